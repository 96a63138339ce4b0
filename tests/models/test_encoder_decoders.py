"""T5 and BART give transformers' log-probabilities and greedy tokens, however they are scheduled."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tailrace.models.hub import download
from tailrace.server.bench.prose import prose
from tailrace.server.engine.processes.handle import EngineHandle
from tailrace.server.messages import EngineConfig, Request, Sampling
from tests.checkpoints import ENCODER_DECODERS, randomize, tiny_config
from tests.engine.driver import Replies, run, run_alone, start
from tests.engine.test_speculation import always_drafting
from tests.models.harness import TOKENS
from tests.models.test_families import TOP, assert_scores

SOURCES = [TOKENS * 2, TOKENS[3:4], TOKENS[::-1][:33]]


@pytest.fixture(scope="module", params=ENCODER_DECODERS)
def tiny(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = randomize(AutoModelForSeq2SeqLM.from_config(tiny_config(request.param)))
    model.generation_config.forced_bos_token_id = 1 if request.param == "bart" else None
    model.save_pretrained(folder)
    return folder, model.requires_grad_(False)


def requests(prompt, sources, max_tokens):
    return [
        Request(id, prompt, max_tokens, Sampling(seed=id), logprobs=TOP, encoder_prompt=tuple(source))
        for id, source in enumerate(sources)
    ]


def assert_matches(model, requests, replies):
    for request in requests:
        reply = replies[request.id]
        ids = torch.tensor([request.prompt + reply.tokens[:-1]])
        logits = model(torch.tensor([request.encoder_prompt]), decoder_input_ids=ids).logits[0]
        rows = logits[-request.max_tokens :].log_softmax(1)
        for scores, token, expected in zip(reply.logprobs, reply.tokens, rows, strict=True):
            assert_scores(scores, token, expected)


@pytest.mark.parametrize(("backend", "max_tokens"), [("cpu", 40), ("triton", 3)])
def test_log_probabilities(tiny, backend, max_tokens):
    folder, model = tiny
    engine = start(folder, backend=backend, max_num_batched_tokens=64, kv_cache_memory_bytes=1 << 23)
    assert engine.ready.decoder_prompt == ((2, 1) if model.config.model_type == "bart" else (0,))
    sent = requests(engine.ready.decoder_prompt, SOURCES, max_tokens)
    assert_matches(model, sent, run(engine, sent))


def test_the_same_bits_batched_preempted_cached_padded_and_with_drafts(tiny):
    folder, rng = tiny[0], random.Random(0)
    alone = start(folder, enable_prefix_caching=False)
    sources = [rng.choices(range(3, 200), k=rng.choice([1, 20, 70])) for _ in range(6)]
    sent = requests(alone.ready.decoder_prompt, sources * 2, 70)
    expected = run_alone(alone, sent)
    cramped = run(start(folder, pages=10, max_model_len=100, max_num_batched_tokens=16), sent)
    assert cramped == expected and cramped.stats.preemptions
    assert run(start(folder, pipelined=True, max_model_len=100, max_num_batched_tokens=32), sent) == expected
    drafted = run(always_drafting(folder, "model"), sent)
    assert drafted == expected and drafted.stats.accepted


def test_the_encoder_runs_once_for_all_choices(tiny, monkeypatch):
    engine, rows = start(tiny[0]), []
    encoder = engine.runner.executor.encoder
    monkeypatch.setattr(encoder, "run", lambda: rows.append(encoder.inputs.rows))
    (first,) = requests(engine.ready.decoder_prompt, SOURCES[:1], 5)
    run(engine, [replace(first, id=choice, choice=choice) for choice in range(4)])
    assert rows == [len(SOURCES[0])]
    run(engine, [replace(first, cache_salt=b"another key")])
    assert len(rows) == 2


@pytest.mark.parametrize("tiny", ["flan_t5"], indirect=True)
def test_two_ranks(tiny):
    folder, model = tiny
    engine, replies = (
        EngineHandle(EngineConfig(str(folder), backend="cpu", tensor_parallel_size=2)),
        Replies(),
    )
    try:
        sent = requests(engine.wait_ready().decoder_prompt, SOURCES, 4)
        engine.send(sent)
        while not all(replies[request.id].finish for request in sent):
            replies.take(engine.receive())
    finally:
        engine.close()
    assert_matches(model, sent, replies)


def test_real_t5_gives_transformers_greedy_tokens():
    folder = download("google-t5/t5-small")
    engine, model = start(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    texts = ["translate English to German: The house is wonderful.", f"summarize: {prose(500)}"]
    for source in AutoTokenizer.from_pretrained(folder)(texts).input_ids:
        request = Request(0, (0,), 30, Sampling(0), stop_token_ids=(1,), encoder_prompt=tuple(source))
        expected = model.generate(torch.tensor([source]), max_new_tokens=30, num_beams=1)[0].tolist()
        assert [*engine.ready.decoder_prompt, *run(engine, [request])[0].tokens] == expected
