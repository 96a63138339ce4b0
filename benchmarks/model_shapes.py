"""Random bf16 weights in real models' shapes: speed on the CPU against its limits, and memory while loading.

Both limits count the matrices alone: attention, recurrent state and sampling are treated as overhead.
Prefill does not count the last layer's MLP, which only the last token needs.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from ceilings import matmul_ceiling, read_bandwidth
from safetensors.torch import save_file

from tailrace.kernels.cpu import CpuKernels
from tailrace.models.checkpoint import Checkpoint, stored_shapes
from tailrace.models.loader import load_model
from tailrace.models.spec import ExpertsSpec, find
from tailrace.models.weights import Projection, Weight
from tailrace.server.engine.core import Engine
from tailrace.server.engine.startup.loading import load
from tailrace.server.messages import EngineConfig, Request, Sampling

PROMPT_TOKENS, DECODE_PROMPT_TOKENS, OUTPUT_TOKENS, REPEATS = 512, 64, 64, 5
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


def shape(model_type: str, *sizes: int, **others: object) -> dict[str, object]:
    common = {"model_type": model_type, "dtype": "bfloat16", "tie_word_embeddings": True}
    return common | dict(zip(SIZES, sizes, strict=True)) | others


SHAPES = {
    "qwen3-0.6b": shape("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, 40960),
    "gemma-3-1b": shape("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, 32768, sliding_window=512),
    "qwen3.5-0.8b": shape(
        "qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, 262144, linear_num_value_heads=16
    ),
    # Mixtral's layers, in the sizes of Granite 3.1's smallest expert model.
    "moe-1b-a400m": shape(
        "mixtral", 49155, 1024, 512, 24, 16, 8, 64, 131072, num_local_experts=32, num_experts_per_tok=8
    ),
}


def write_checkpoint(folder: Path, config: dict[str, object]) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    dummy = Checkpoint(folder, dummy=True)
    tensors = {
        name: dummy.read(Weight(name, size)).clone(memory_format=torch.contiguous_format)
        for name, size in stored_shapes(dummy.spec).items()
    }
    save_file(tensors, folder / "model.safetensors")


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def load_peak(folder: Path) -> float:
    """How far loading raises the resident size, mapped files included, as a multiple of the weights."""
    kernels, before = CpuKernels(torch.device("cpu"), torch.bfloat16), resident_bytes("VmRSS")
    checkpoint = Checkpoint(folder)
    load_model(checkpoint, kernels, checkpoint.spec.max_positions)
    return (resident_bytes("VmHWM") - before) / (folder / "model.safetensors").stat().st_size


def parameters_per_token(part: object) -> int:
    total = sum(projection.parameters for projection in find(part, Projection))
    for experts in find(part, ExpertsSpec):
        idle = len(experts.up.matrices) - experts.top_k
        total -= idle * (experts.up.matrices[0].parameters + experts.down.matrices[0].parameters)
    return total


def beside(rate: Callable[[], float], ceiling: Callable[[], float]) -> tuple[float, float]:
    """A shared host's limits change by the second, so the two take turns. The median ratio counts."""
    pairs = sorted(((rate(), ceiling()) for _ in range(REPEATS)), key=lambda pair: pair[0] / pair[1])
    return pairs[REPEATS // 2]


def speeds(folder: Path) -> tuple[float, float, float, float]:
    """One client's decode rate and the memory's, then its prefill rate and the matmul's."""
    engine = Engine(load(EngineConfig(str(folder), backend="cpu", speculation="off", max_model_len=2048)))
    draw = random.Random(0)

    def serve(prompt_tokens: int, max_tokens: int) -> list[float]:
        """When each token came, in seconds."""
        prompt = tuple(draw.randrange(engine.ready.vocab_size) for _ in range(prompt_tokens))
        engine.add(Request(0, prompt, max_tokens, Sampling(temperature=0.8, top_k=40)))
        start, times = time.perf_counter(), []
        while engine.busy:
            times += [time.perf_counter() - start for _ in engine.step().deltas]
        return times

    def decode() -> float:
        times = serve(DECODE_PROMPT_TOKENS, OUTPUT_TOKENS + 1)
        return OUTPUT_TOKENS / (times[-1] - times[0])

    def prefill() -> float:
        return PROMPT_TOKENS / serve(PROMPT_TOKENS, 1)[0]

    return *beside(decode, read_bandwidth), *beside(prefill, lambda: matmul_ceiling(torch.bfloat16))


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layers", type=int, help="fewer layers, for a quick look")
    options = parser.parse_args()
    print("| Shape | Decode, tokens/s | of GB/s | Prefill, tokens/s | of GFLOP/s | Load peak |")
    print("|---|---|---|---|---|---|")
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as temporary:
            folder, config = Path(temporary), SHAPES[name]
            in_new_process(
                write_checkpoint,
                folder,
                config | {"num_hidden_layers": options.layers or config["num_hidden_layers"]},
            )
            peak = in_new_process(load_peak, folder)
            decode, bandwidth, prefill, ceiling = in_new_process(speeds, folder)
            spec = Checkpoint(folder).spec
        layers, late = (
            parameters_per_token(spec.stack.layers),
            parameters_per_token(spec.stack.layers[-1].blocks[-1]),
        )
        read, computed = 2 * (layers + spec.head.parameters) * decode, 2 * (layers - late) * prefill
        decoding = f"{decode:.1f} | {read / bandwidth:.0%} of {bandwidth / 1e9:.0f}"
        prefilling = f"{prefill:.0f} | {computed / ceiling:.0%} of {ceiling / 1e9:.0f}"
        print(f"| {name} | {decoding} | {prefilling} | {peak:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
