"""The timed stages of gpu_check.py."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from gpu_accuracy import generate, open_kernels
from gpu_check import Row
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

from tailrace.kernels.interface import PAGE_SIZE, Attention, Kernels
from tailrace.server.engine.core import Engine
from tailrace.server.engine.startup.loading import load
from tailrace.server.engine.startup.self_check import check_kernels, noise, ragged_batch
from tailrace.server.engine.transfer import fence
from tailrace.server.messages import EngineConfig, Request, Sampling

# Width, feed-forward width, layers, heads, KV heads, vocabulary, and whether the head is tied.
SHAPES = {
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128_256, True),
    "Llama-3.1-8B": (4096, 14_336, 32, 32, 8, 128_256, False),
    "rehearsal": (32, 48, 1, 2, 1, 100, False),
}
LAYERS = 8  # attention is timed over this many calls in one graph, which share a plan as a model's layers do


def seconds(kernels: Kernels, work: Callable[[], object], repeats: int) -> float:
    started = perf_counter()
    for _ in range(repeats):
        work()
    fence(kernels.device)()
    return (perf_counter() - started) / repeats


def warm_seconds(kernels: Kernels, work: Callable[[], object]) -> float:
    seconds(kernels, work, 1)
    return seconds(kernels, work, 20 if kernels.device.type == "cuda" else 1)


def against_ceilings(rehearse: bool) -> Iterator[Row]:
    kernels = open_kernels(rehearse)
    source = noise(kernels, 2**10 if rehearse else 2**30)
    bandwidth = 2 * source.nbytes / warm_seconds(kernels, partial(torch.empty_like(source).copy_, source))
    yield "copy, bytes read and written", f"{bandwidth / 1e9:,.0f} GB/s", None
    size = 64 if rehearse else 8192
    matrix = noise(kernels, size, size)
    yield (
        f"matmul, {size} cubed",
        f"{2 * size**3 / warm_seconds(kernels, partial(torch.mm, matrix, matrix)) / 1e12:,.0f} TFLOP/s",
        None,
    )

    # Sequences, new rows of each, and context.
    cases = [(2, 1, 32), (1, 32, 32)] if rehearse else [(64, 1, 4096), (1, 1, 65_536), (1, 8192, 8192)]
    layer = (
        Attention(2, 1, 16, 0.25, stores=False)
        if rehearse
        else Attention(32, 8, 128, 128**-0.5, stores=False)
    )
    for count, rows, context in cases:
        ours, cudnn = time_attention(kernels, layer, count, rows, context)
        if rows == 1:
            rate = count * context // PAGE_SIZE * kernels.page_bytes(layer) / ours
            what, speed = (
                f"decode attention, {count} x {context}",
                f"{rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of copy",
            )
        else:
            rate = 2 * layer.heads * layer.head_size * rows * context / ours
            what, speed = f"prefill attention, {rows}", f"{rate / 1e12:,.0f} TFLOP/s"
        yield what, f"{speed}, {cudnn / ours:.0%} of cuDNN", None


def time_attention(
    kernels: Kernels, layer: Attention, count: int, rows: int, context: int
) -> tuple[float, float]:
    """Ours reads shuffled pages, and cuDNN contiguous tensors."""
    pages, on_gpu = count * context // PAGE_SIZE, kernels.device.type == "cuda"
    tables = (torch.randperm(pages) + 1).view(count, -1).tolist()
    batch = ragged_batch([range(context - rows, context)] * count, tables, kernels.device, padding=0)
    cache, queries = (
        kernels.new_cache(layer, pages + 1).normal_(),
        noise(kernels, count * rows, layer.heads * layer.head_size),
    )
    layers = LAYERS if on_gpu else 1
    replay = kernels.record(
        lambda: [kernels.attention(queries, layer, cache, batch) for _ in range(layers)][-1]
    )
    ours = warm_seconds(kernels, partial(replay, len(queries))) / layers

    query = noise(kernels, count, layer.heads, rows, layer.head_size)
    key, value = noise(kernels, 2, count, layer.kv_heads, context, layer.head_size)
    attend = partial(
        functional.scaled_dot_product_attention, query, key, value, is_causal=rows > 1, enable_gqa=True
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if on_gpu else nullcontext():
        return ours, warm_seconds(kernels, attend)


def llama_config(name: str, rehearse: bool) -> LlamaConfig:
    width, inner, layers, heads, kv_heads, vocabulary, tied = SHAPES["rehearsal" if rehearse else name]
    return LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=2048,
        dtype="float16" if rehearse else "bfloat16",
    )


def workloads(name: str, crowd: int, rehearse: bool) -> Iterator[tuple[str, torch.Tensor, int]]:
    """A description, the prompts, and how many tokens each is to get."""
    sizes = {"one client": (1, 64, 256)} | ({f"{crowd} at once": (crowd, 1000, 1000)} if "8B" in name else {})
    for what, size in sizes.items():
        count, prompt, reply = (min(size[0], 2), 3, 2) if rehearse else size
        yield f"{what}, {prompt} in, {reply} out", torch.randint(3, 100, (count, prompt)), reply


def our_speed(name: str, rehearse: bool) -> Iterator[Row]:
    """Without speculation, which the loops of a random model would flatter."""
    with TemporaryDirectory() as folder:
        llama_config(name, rehearse).save_pretrained(folder)
        started = perf_counter()
        engine = Engine(
            load(EngineConfig(folder, backend="triton", load_format="dummy", speculation="off")),
            pipelined=True,
        )
    loaded, model = perf_counter() - started, engine.runner.executor.model
    checked = seconds(model.kernels, partial(check_kernels, model.kernels, model), 1)
    yield "start-up; its kernel check, once compiled", f"{loaded:.0f} s; {checked:.2f} s", None
    for what, prompts, reply in workloads(name, 192, rehearse):
        requests = [
            Request(index, tuple(prompt), reply, Sampling(0.8, 40, seed=index))
            for index, prompt in enumerate(prompts.tolist())
        ]
        started = perf_counter()
        tokens = sum(len(delta.tokens) for deltas in generate(engine, requests).values() for delta in deltas)
        yield what, f"{tokens / (perf_counter() - started):,.0f} tokens/s", None


def transformers_speed(name: str, rehearse: bool) -> Iterator[Row]:
    """One client gets a static cache, with which `generate` compiles the model on a GPU."""
    kernels = open_kernels(rehearse)
    with kernels.device:
        model = AutoModelForCausalLM.from_config(llama_config(name, rehearse), dtype=kernels.dtype).eval()
    for what, prompts, reply in workloads(name, 64, rehearse):
        run = partial(
            model.generate, prompts.to(kernels.device), min_new_tokens=reply, max_new_tokens=reply,
            do_sample=True, temperature=0.8, top_k=40, pad_token_id=0,
        )  # fmt: skip
        if len(prompts) == 1:
            run = partial(run, cache_implementation="static")
            seconds(kernels, run, 1)
        yield what, f"{len(prompts) * reply / seconds(kernels, run, 1):,.0f} tokens/s", None


STAGES = {"ceilings and attention": against_ceilings} | {
    f"{name}, {server}": partial(stage, name)
    for server, stage in (("tailrace", our_speed), ("transformers", transformers_speed))
    for name in ("Llama-3.2-1B", "Llama-3.1-8B")
}
