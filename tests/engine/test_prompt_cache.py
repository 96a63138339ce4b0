"""Pages come back from disk with the same bits, and only where they belong."""

import errno
import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import numpy as np
import psutil
import pytest

from tailrace.server.engine.prompt_cache import folder as folder_module
from tailrace.server.engine.prompt_cache import identity
from tailrace.server.engine.prompt_cache.folder import BLOCK, PAGE_NAME, PageFolder
from tailrace.server.messages import EngineError, Request, Sampling
from tests.engine.driver import run, start
from tests.servers import running_server


def request(seed=0, length=200, **fields):
    prompt = tuple(random.Random(seed).choices(range(3, 200), k=length))
    return Request(0, prompt, 40, Sampling(seed=1), logprobs=2, **fields)


def answer(engine, request):
    reply = run(engine, [request])[0]
    engine.flush()
    return reply


def page_files(folder):
    """The most recently used first, which for one prompt is in its order."""
    files = [path for path in folder.rglob("*") if PAGE_NAME.fullmatch(path.name)]
    return sorted(files, key=lambda path: -path.stat().st_mtime_ns)


@pytest.fixture
def restart(llama, tmp_path):
    return lambda model=llama, **options: start(model, prompt_cache_dir=str(tmp_path / "cache"), **options)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"pipelined": True}),
        ("llama", {"backend": "reference"}),
        ("gemma3", {}),
        ("phi3", {}),
        ("qwen3_5", {}),
    ],
)
def test_after_a_restart(checkpoints, restart, family, options):
    model, first = checkpoints(family), request(length=150)
    engine = restart(model, **options)
    computed = answer(engine, first)
    next_turn = replace(first, prompt=(*first.prompt, *computed.tokens, 5, 6))
    restarted = restart(model, **options)
    later, again = answer(restarted, next_turn), answer(restarted, first)
    assert (computed.cached_tokens, again.cached_tokens, later.cached_tokens) == (0, 128, 160)
    assert again == answer(engine, first) and later == answer(engine, next_turn)
    assert again == computed or options.get("backend") == "reference"  # whose sums follow the batch


def test_after_eviction(llama, restart):
    page_bytes = start(llama).scheduler.layout.groups[0].page_bytes
    engine = restart(kv_cache_memory_bytes=9 * page_bytes)
    computed = [answer(engine, request(seed)) for seed in range(3)]
    together = run(engine, [replace(request(seed), id=seed) for seed in range(3)])
    assert [together[seed] for seed in range(3)] == computed
    assert [reply.cached_tokens for reply in together.values()] == [192] * 3


def test_a_cpu_bounds_what_it_keeps_unless_told_otherwise(llama):
    settings = {}, {"kv_cache_memory_bytes": 10**8}, {"fill_kv_cache": True}
    assert [start(llama, **options).scheduler.layout.sparing for options in settings] == [True, False, False]


def test_an_abort_during_the_read_leaves_no_page_held(restart):
    answer(restart(), request())
    engine = restart()
    engine.add(request())
    assert engine.step().stats.cache_usage > 0
    engine.abort([0])
    run(engine, [])


def test_whatever_changes_a_page_changes_its_key(llama, restart, tmp_path, monkeypatch):
    def hit(model=llama, **options):
        return answer(restart(model, **options), request()).cached_tokens

    assert hit() == 0
    moved = shutil.copytree(llama, tmp_path / "moved")
    assert hit(moved, max_num_seqs=3, speculation="ngram") == 192
    with (moved / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"\1\1")
    assert hit(moved) == 0
    assert hit(hf_overrides={"rms_norm_eps": 0.01}) == hit(backend="reference") == 0
    assert hit(kv_cache_dtype="float16") == hit(kv_cache_dtype="bfloat16") == hit(quantization="int8") == 0
    assert answer(restart(), request(cache_salt=b"other")).cached_tokens == 0
    monkeypatch.setattr("tailrace.kernels.cpu.code_cache.BUILD", "another instruction set")
    assert hit() == 0
    monkeypatch.setattr(identity, "CODE", ["another release"])
    assert hit() == 0


def test_a_damaged_file_is_a_miss_and_is_written_again(restart, tmp_path):
    computed = answer(restart(), request())
    files = page_files(tmp_path)
    good = files[3].read_bytes()
    flipped, newer = bytearray(good), bytearray(good)
    flipped[len(good) // 2] ^= 1
    newer[8] += 1
    for damaged in b"", good[:BLOCK], good + b"\0", flipped, newer, files[2].read_bytes():
        files[3].write_bytes(damaged)
        reply = answer(restart(), request())
        assert reply == computed and reply.cached_tokens == 96
        assert files[3].read_bytes() == good


def test_files_are_private(restart, tmp_path):
    answer(restart(), request())
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}


def test_the_limit_keeps_the_beginning_of_the_latest_prompt(restart, tmp_path):
    answer(restart(), request(1))
    limit = 5 * page_files(tmp_path)[0].stat().st_size
    answer(restart(prompt_cache_bytes=limit), request(2))
    assert sum(path.stat().st_size for path in page_files(tmp_path)) <= limit
    assert answer(restart(), request(2)).cached_tokens >= 128


def test_writers_share_one_limit_and_leave_other_files_alone(tmp_path):
    def write(seed):
        folder, rng = PageFolder(tmp_path, 20 * BLOCK), random.Random(seed)
        memory = np.zeros(2 * BLOCK, np.uint8)
        for used in range(60):
            folder.write(rng.randbytes(32), memory[-memory.ctypes.data % BLOCK :][:BLOCK].data, used)
            with folder._lock():
                assert len(page_files(tmp_path)) <= 20

    (notes := tmp_path / "notes.txt").write_text("mine")
    list(ThreadPoolExecutor(3).map(write, range(3)))
    assert len(page_files(tmp_path)) >= 18 and notes.exists()


def test_a_full_disk_harms_no_request(llama, restart, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = restart()
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "bypass_page_cache", full)
        assert answer(engine, request()) == answer(start(llama), request())
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["usage"]
    shutil.rmtree(tmp_path / "cache")
    answer(engine, request())
    assert answer(restart(), request()).cached_tokens == 192


def test_a_folder_that_cannot_be_made_stops_start_up(restart, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(EngineError, match=r"Cannot keep the prompt cache in .*cache: File exists"):
        restart()


def test_a_key_keeps_its_pages_through_a_kill_and_a_new_list_of_keys(llama, tmp_path):
    def complete(server, key):
        body = {"prompt": request().prompt, "max_tokens": 8, "seed": 1, "logprobs": 1}
        headers = {"authorization": f"Bearer {key}"}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, headers=headers, timeout=60).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    flags = "--backend=cpu", "--speculation=off", f"--prompt-cache-dir={tmp_path}", "--prompt-cache-bytes=1G"
    with running_server(llama, *flags, "--api-key=first", "--api-key=second") as server:
        _, computed = complete(server, "first")
        while len(page_files(tmp_path)) < 6:
            complete(server, "first")
        for process in *psutil.Process(server.process.pid).children(), server.process:
            process.kill()
    with running_server(llama, *flags, "--api-key=second", "--api-key=first") as server:
        assert complete(server, "second") == (0, computed)
        assert complete(server, "first") == (192, computed)
