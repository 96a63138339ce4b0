"""Every family gives transformers' log-probabilities through the engine, however its tokens are scheduled."""

from collections import defaultdict

import pytest
import torch

from tailrace.kernels.interface import PAGE_SIZE
from tailrace.server.engine.core import Engine
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import EngineConfig, Request, Sampling
from tailrace.server.scheduler.costs import StepCosts
from tests.checkpoints import FAMILIES, ROPE_THRESHOLD, reference_logprobs
from tests.models.harness import TOKENS

TOP = 5


class Client:
    def __init__(self, folder, **options):
        small = {"max_model_len": 128, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 22}
        self.engine = Engine(load(EngineConfig(str(folder), dtype="float32", **small, **options)))
        self.folder, self.requests, self.deltas = folder, [], defaultdict(list)

    def send(self, prompt, max_tokens, **options):
        request = Request(len(self.requests), tuple(prompt), max_tokens, Sampling(0), logprobs=TOP, **options)
        self.requests.append(request)
        self.engine.add(request)
        return request

    def wait(self, until=lambda: False):
        while self.engine.busy and not until():
            deltas, self.stats, _ = self.engine.step()
            for delta in deltas:
                self.deltas[delta.id].append(delta)

    def reply(self, request):
        return [token for delta in self.deltas[request.id] for token in delta.tokens]

    def check(self):
        for request in self.requests:
            tokens, deltas = list(request.prompt), self.deltas[request.id]
            if request.score_prompt:
                rows = reference_logprobs(self.folder, tokens)[:-1]
                for scores, token, expected in zip(deltas[0].prompt_logprobs, tokens[1:], rows, strict=True):
                    assert_scores(scores, token, expected)
            # One pass per token, since under LongRoPE the length changes every position.
            for delta in deltas:
                for scores, token in zip(delta.logprobs, delta.tokens, strict=True):
                    assert_scores(scores, token, reference_logprobs(self.folder, tokens)[-1])
                    tokens.append(token)
            assert len(tokens) == len(request.prompt) + request.max_tokens


def assert_scores(scores, token, expected):
    ids, top = zip(*scores.top, strict=True)
    torch.testing.assert_close(
        torch.tensor([scores.chosen, *top]), expected[[token, *ids]], atol=1e-3, rtol=0
    )
    torch.testing.assert_close(torch.tensor(top), expected.topk(TOP).values, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_batched_chunked_preempted_and_cached(saved, backend, family):
    client = Client(saved(family), backend=backend, max_num_batched_tokens=60, speculation="off")
    long = client.send(TOKENS, 4, score_prompt=True)  # past the window, in chunks
    crossing = client.send(TOKENS[::-1][: ROPE_THRESHOLD - 2], 4)
    client.wait(until=lambda: client.reply(crossing))
    client.send(TOKENS[5:8], 1, tenant=1)  # a newcomer takes a place from the tenant who holds both
    client.wait()
    next_turn = client.send([*TOKENS, *client.reply(long), 7, 8], 1)
    client.wait()

    client.check()
    assert client.stats.preemptions
    assert client.deltas[next_turn.id][0].cached_tokens >= 2 * PAGE_SIZE


@pytest.mark.parametrize("family", FAMILIES)
def test_speculation_is_exact_or_off(saved, family, monkeypatch):
    monkeypatch.setattr(
        StepCosts, "seconds", lambda self, work: 1.0
    )  # drafts are free, however busy the machine
    client = Client(saved(family), backend="cpu")
    prompt = TOKENS[:28]  # the reply passes the end of a page, the window and the RoPE threshold
    plain = client.send(prompt, 24)
    client.wait()
    guess = client.reply(plain)
    guess[9] = guess[9] ^ 1  # so that some drafts are rejected
    drafted = client.send(prompt, 24, prediction=tuple(guess))
    client.wait()

    def logprobs(request):
        return [scores for delta in client.deltas[request.id] for scores in delta.logprobs]

    assert logprobs(drafted) == logprobs(plain)
    recurrent = "linear_attention" in FAMILIES[family].get("layer_types", ())
    assert (client.stats.accepted == 0) if recurrent else (client.stats.accepted > 0)
