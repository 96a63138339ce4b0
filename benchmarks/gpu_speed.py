"""The timed stages of gpu_check.py."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import torch
from gpu_accuracy import generate, open_kernels, pool
from gpu_check import Row
from operands import PACKED_TYPES
from torch.autograd import DeviceType
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from transformers import AutoModelForCausalLM, BertConfig, LlamaConfig

from tailrace.kernels.interface import IDENTITY, PAGE_SIZE, Attention, Kernels, Linear
from tailrace.server.engine.core import Engine
from tailrace.server.engine.pooling import PoolingEngine
from tailrace.server.engine.startup.loading import load
from tailrace.server.engine.startup.self_check import noise, pack_noise, ragged_batch
from tailrace.server.engine.transfer import fence
from tailrace.server.messages import EngineConfig, Request, Sampling

# Width, feed-forward width, layers, heads, KV heads, vocabulary, and whether the head is tied.
SHAPES = {
    "Llama-3.2-1B": (2048, 8192, 16, 32, 8, 128_256, True),
    "Llama-3.1-8B": (4096, 14_336, 32, 32, 8, 128_256, False),
    "rehearsal": (32, 48, 1, 2, 1, 100, False),
}
LAYERS = 8  # a kernel is timed over this many calls in one graph, as in a model


def seconds(kernels: Kernels, work: Callable[[], object], repeats: int) -> float:
    started = perf_counter()
    for _ in range(repeats):
        work()
    fence(kernels.device)()
    return (perf_counter() - started) / repeats


def warm_seconds(kernels: Kernels, work: Callable[[], object]) -> float:
    seconds(kernels, work, 1)
    return seconds(kernels, work, 20 if kernels.device.type == "cuda" else 1)


def layer_seconds(kernels: Kernels, call: Callable[[int], torch.Tensor], layers: int) -> float:
    replay = kernels.record(lambda: [call(layer) for layer in range(layers)][-1])
    return warm_seconds(kernels, partial(replay, 0)) / layers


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
    ours = {}
    for count, rows, context in cases:
        what = f"decode attention, {count} x {context}" if rows == 1 else f"prefill attention, {rows}"
        ours[what] = taken = time_attention(kernels, layer, count, rows, context)
        if rows == 1:
            rate = count * context // PAGE_SIZE * kernels.page_bytes(layer) / taken
            yield what, f"{rate / 1e9:,.0f} GB/s, {rate / bandwidth:.0%} of copy", None
        else:
            yield (
                what,
                f"{2 * layer.heads * layer.head_size * rows * context / taken / 1e12:,.0f} TFLOP/s",
                None,
            )
    # Last, because cuDNN may refuse a shape or spoil the process.
    for (what, taken), case in zip(ours.items(), cases, strict=True):
        try:
            yield what, f"{time_cudnn(kernels, layer, *case) / taken:.0%} of cuDNN", None
        except RuntimeError as error:
            yield what, f"cuDNN failed: {str(error).splitlines()[0]}", None


def time_attention(kernels: Kernels, layer: Attention, count: int, rows: int, context: int) -> float:
    """On shuffled pages."""
    pages = count * context // PAGE_SIZE
    tables = (torch.randperm(pages) + 1).view(count, -1).tolist()
    batch = ragged_batch([range(context - rows, context)] * count, tables, kernels.device, padding=0)
    cache = kernels.new_cache(layer, pages + 1).normal_()
    queries = noise(kernels, count * rows, layer.heads * layer.head_size)
    layers = LAYERS if kernels.device.type == "cuda" else 1
    return layer_seconds(kernels, lambda _: kernels.attention(queries, layer, cache, batch), layers)


def time_cudnn(kernels: Kernels, layer: Attention, count: int, rows: int, context: int) -> float:
    """On contiguous tensors."""
    query = noise(kernels, count, layer.heads, rows, layer.head_size)
    key, value = noise(kernels, 2, count, layer.kv_heads, context, layer.head_size)
    attend = partial(
        functional.scaled_dot_product_attention, query, key, value, is_causal=rows > 1, enable_gqa=True
    )
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if kernels.device.type == "cuda" else nullcontext():
        return warm_seconds(kernels, attend)


def packed_speed(rehearse: bool) -> Iterator[Row]:
    """Each call has a matrix of its own, so that together they do not fit in the card's cache."""
    kernels, layers = open_kernels(rehearse), 1 if rehearse else LAYERS
    like = Linear(256, 16, IDENTITY) if rehearse else Linear(4096, 8192, IDENTITY)

    def microseconds(linears: list[Linear], rows: int) -> str:
        x = noise(kernels, rows, like.inputs)
        taken = layer_seconds(kernels, lambda layer: kernels.linear(x, linears[layer]), layers)
        return f"{taken * 1e6:,.0f} µs for {rows}"

    for kind in None, "int8", "int4", "MXFP4", "Q4_K", "GPTQ", "FP8":
        linears = [pack_noise(kernels, like, PACKED_TYPES.get(kind, kind)) for _ in range(layers)]
        times = ", ".join(microseconds(linears, rows) for rows in (1, 2 if rehearse else 2048))
        yield f"{like.inputs} by {like.outputs}, {kind or 'cuBLAS'}", f"{times} rows", None


def embedder_speed(rehearse: bool) -> Iterator[Row]:
    width, layers, heads, tokens = (16, 1, 1, 256) if rehearse else (384, 6, 12, 2**18)
    with TemporaryDirectory() as folder:
        BertConfig(
            vocab_size=100,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            dtype="float16",
        ).save_pretrained(folder)
        engine = PoolingEngine(load(EngineConfig(folder, backend="triton", load_format="dummy")))
    for length in (256,) if rehearse else (16, 256):
        texts, started = list(torch.randint(100, (tokens // length, length))), perf_counter()
        pool(engine, texts)
        yield f"texts of {length}", f"{tokens / (perf_counter() - started):,.0f} tokens/s", None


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


def requests_for(prompts: torch.Tensor, reply: int) -> list[Request]:
    return [
        Request(index, tuple(prompt), reply, Sampling(0.8, 40, seed=index))
        for index, prompt in enumerate(prompts.tolist())
    ]


def our_speed(name: str, rehearse: bool) -> Iterator[Row]:
    """With the default settings. A random model that loops would flatter lookup, so its hits are shown."""
    with TemporaryDirectory() as folder:
        llama_config(name, rehearse).save_pretrained(folder)
        started = perf_counter()
        engine = Engine(load(EngineConfig(folder, backend="triton", load_format="dummy")), pipelined=True)
    yield "start-up", f"{perf_counter() - started:.0f} s", None
    waited, synchronize = 0.0, torch.cuda.Event.synchronize

    def wait(event: torch.cuda.Event) -> None:
        nonlocal waited
        started = perf_counter()
        synchronize(event)
        waited += perf_counter() - started

    for what, prompts, reply in workloads(name, 192, rehearse):
        requests, waited, accepted = requests_for(prompts, reply), 0.0, engine.accepted
        with patch.object(torch.cuda.Event, "synchronize", wait):
            started = perf_counter()
            generate(engine, requests)
            taken = perf_counter() - started
        tokens, drafts = len(requests) * reply, engine.accepted - accepted
        split = f"the host works {1 - waited / taken:.0%} of the time, and waits for the rest"
        yield what, f"{tokens / taken:,.0f} tokens/s, {drafts / tokens:.0%} from drafts; {split}", None
    yield "one client, on the device", device_time(engine, 2 if rehearse else 64), None


def device_time(engine: Engine, tokens: int) -> str:
    """A kernel that is launched early waits for the one before it, so each counts from that one's end."""
    with profile() as profiler:
        generate(engine, requests_for(torch.tensor([[3]]), tokens))
    kind = DeviceType.CUDA if engine.runner.device.type == "cuda" else DeviceType.CPU
    events = [event for event in profiler.events() if event.device_type == kind]
    spans = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
    spent, reached = Counter(), 0.0
    for start, end, kernel in spans:
        spent[kernel[:24]] += max(end - max(start, reached), 0) / tokens
        reached = max(reached, end)
    largest = ", ".join(f"{kernel} {time:,.0f}" for kernel, time in spent.most_common(6))
    return f"{spent.total():,.0f} µs a token: {largest}"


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


LLAMAS = "Llama-3.1-8B", "Llama-3.2-1B"
FIRST_STAGES = {f"{name}, tailrace": partial(our_speed, name) for name in LLAMAS} | {
    "ceilings and attention": against_ceilings
}
STAGES = {"packed matmuls": packed_speed, "all-MiniLM-L6-v2": embedder_speed} | {
    f"{name}, transformers": partial(transformers_speed, name) for name in LLAMAS
}
