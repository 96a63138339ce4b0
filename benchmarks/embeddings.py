"""Times all-MiniLM-L6-v2 over HTTP, beside ONNX Runtime and OpenVINO in-process.

Run it as `python -m benchmarks.embeddings`.
"""

import base64
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from benchmarks import servers
from benchmarks.peers import parse_arguments, run_peer
from tailrace.server.bench.prose import prose

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
QUERY = "How do I catch an exception?"
TEXTS_PER_REQUEST = 256
OURS = {"float32": [], "bfloat16": ["--dtype", "bfloat16"], "int8": ["--quantization", "int8"]}
PEERS = ["onnxruntime float32", "openvino float32", "openvino bfloat16", "onnxruntime int8", "openvino int8"]
# How many times as fast we mean to be as the fastest peer of these precisions.
FLOORS = {
    "float32": (1.4, ("float32",)),
    "bfloat16": (1.6, ("float32", "bfloat16")),
    "int8": (2.0, ("float32", "bfloat16", "int8")),
}
LEAST_COSINE = 0.999
Result = tuple[dict[str, float], list[list[float]]]  # seconds by workload, and the checked texts' vectors


def workloads() -> dict[str, list[str]]:
    text, rng = prose(), np.random.default_rng(0)
    sentences = [sentence for sentence in re.split(r"(?<=\.)\s+", text) if 4 <= len(sentence.split()) <= 40]
    words = text.split()
    ends = rng.integers(90, 160, 128).cumsum()
    passages = [" ".join(words[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
    return {"sentences": sentences[:1024], "passages": passages}


def ours(flags: list[str], texts: dict[str, list[str]], checked: list[str]) -> Result:
    """One client, in the order of the texts. Tokenizing, JSON and base64 all count."""
    with servers.tailrace(MODEL, flags) as server:
        connection = HTTPConnection(server.url.removeprefix("http://"))

        def embed(some: list[str]) -> list[np.ndarray]:
            body = json.dumps({"input": some, "encoding_format": "base64", "truncate": True}).encode()
            connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            data = json.load(connection.getresponse())["data"]
            return [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in data]

        def seconds(some: list[str]) -> float:
            started = time.perf_counter()
            for start in range(0, len(some), TEXTS_PER_REQUEST):
                embed(some[start : start + TEXTS_PER_REQUEST])
            return time.perf_counter() - started

        vectors = [vector.tolist() for vector in embed(checked)]
        timed = {name: seconds(some) for name, some in texts.items()}
        return timed | {"query": statistics.median(seconds([QUERY]) for _ in range(200))}, vectors


def main() -> None:
    arguments = parse_arguments(__doc__)
    texts, tokenizer = workloads(), AutoTokenizer.from_pretrained(MODEL)
    checked = [text for some in texts.values() for text in some[-32:]]

    def encode(some: list[str]) -> list[list[int]]:
        return tokenizer(some, truncation=True, max_length=256).input_ids

    ids = {name: encode(some) for name, some in texts.items()}
    runs: dict[str, Callable[[], Result]] = {
        f"tailrace {precision}": partial(ours, flags, texts, checked) for precision, flags in OURS.items()
    }
    job = {"workloads": ids, "checked": encode(checked), "query": encode([QUERY])[0]}
    for name in PEERS:
        runs[name] = partial(
            run_peer, arguments.peers, "embedding_worker.py", [*name.split(), hf_hub_download(*ONNX)], job
        )

    results = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            results[name].append(run())
    seconds = {
        name: {key: statistics.median(timed[key] for timed, _ in rounds) for key in rounds[0][0]}
        for name, rounds in results.items()
    }
    exact = np.array(results["tailrace float32"][0][1])
    cosines = {name: (exact * rounds[0][1]).sum(1).min() for name, rounds in results.items()}
    print("| Runtime | Sentences, tokens/s | Passages, tokens/s | One query, ms | Least cosine to float32 |")
    print("|---|---|---|---|---|")
    for name, timed in seconds.items():
        rates = " | ".join(f"{sum(map(len, ids[key])) / timed[key]:,.0f}" for key in ids)
        print(f"| {name} | {rates} | {1000 * timed['query']:.2f} | {cosines[name]:.5f} |")
    if not (meets_floors(seconds) and cosines["tailrace int8"] >= LEAST_COSINE):
        sys.exit("A floor is not met.")


def meets_floors(seconds: dict[str, dict[str, float]]) -> bool:
    met = True
    for precision, (floor, rivals) in FLOORS.items():
        for key, own in seconds[f"tailrace {precision}"].items():
            ratio = min(seconds[name][key] for name in PEERS if name.endswith(rivals)) / own
            wanted = 1.0 if key == "query" else floor
            print(f"{precision}, {key}: {ratio:.2f}x the fastest peer (floor {wanted})")
            met &= ratio >= wanted
    return met


if __name__ == "__main__":
    main()
