"""Builds engines and requests, and collects what comes back."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

from tailrace.server.engine.core import Engine
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import EngineConfig, Request, Sampling

VOCABULARY = 275
SPECIAL = ("<pad>", "<s>", "</s>")
EOS = 2
MERGES = [("a", "b"), ("ab", "c"), ("1", "2"), ('"', ":"), ("{", '"')]


@dataclass
class Reply:
    tokens: tuple = ()
    logprobs: tuple = ()
    prompt_logprobs: tuple = ()
    finish: str | None = None
    error: str | None = None
    cached_tokens: int = field(default=0, compare=False)


class Replies(defaultdict):
    def __init__(self):
        super().__init__(Reply)

    def take(self, update):
        self.stats = update.stats
        for delta in update.deltas:
            reply = self[delta.id]
            assert reply.finish is None
            reply.tokens += delta.tokens
            reply.logprobs += delta.logprobs
            reply.prompt_logprobs += delta.prompt_logprobs
            reply.cached_tokens += delta.cached_tokens
            reply.finish, reply.error = delta.finish, delta.error


def start(folder, pipelined=None, pages=None, **options):
    """`pages` cuts each pool down to about this many."""
    config = {"backend": "cpu", "speculation": "off", "max_num_seqs": 16, "max_num_batched_tokens": 256}
    if pages:
        groups = start(folder, **options).scheduler.layout.groups
        config["kv_cache_memory_bytes"] = pages * sum(group.page_bytes for group in groups)
    return Engine(load(EngineConfig(str(folder), **config | options)), pipelined=pipelined)


def run(engine, requests):
    replies = Replies()
    for request in requests:
        engine.add(request)
    while engine.busy:
        replies.take(engine.step())
    assert replies.stats.cache_usage == replies.stats.running == replies.stats.waiting == 0
    return replies


def run_alone(engine, requests):
    return {request.id: run(engine, [request])[request.id] for request in requests}


def mixed_requests(count, seed=0, penalties=True, longest=70, max_tokens=45):
    """Every way to sample, on prompts that often begin alike."""
    rng = random.Random(seed)
    common = rng.choices(range(3, 200), k=longest)
    samplings = [
        {"temperature": 0},
        {"temperature": 0.8, "top_k": 40},
        {"temperature": 1.2, "top_p": 0.9, "min_p": 0.02},
        {"logit_bias": ((7, 3.0), (9, -100.0))},
    ]
    if penalties:
        samplings += [{"repetition_penalty": 1.3}, {"presence_penalty": 0.5, "frequency_penalty": 0.4}]
    return [
        Request(
            index,
            (
                *common[: rng.choice([0, longest // 2, longest])],
                *rng.choices(range(3, 200), k=rng.randint(1, 9)),
            ),
            0 if index == 4 else rng.randint(max_tokens // 2, max_tokens),
            Sampling(seed=index, **samplings[index % len(samplings)]),
            min_tokens=rng.choice([0, 5]),
            stop_token_ids=tuple(rng.sample(range(200), rng.choice([0, 8]))),
            logprobs=index % 3,
            score_prompt=index % 4 == 0,
        )
        for index in range(count)
    ]
