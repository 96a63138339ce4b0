"""Runs in the peers' environment: times one runtime on the token ids that it reads from its input."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

BATCH = 32
THREADS = len(os.sched_getaffinity(0))
Feed = dict[str, np.ndarray]
Model = Callable[[Feed], np.ndarray]


def onnx_runtime(file: str, precision: str, calibration: list[Feed]) -> Model:
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    with TemporaryDirectory() as folder:
        fused = path = Path(folder, "fused.onnx")
        optimize_model(file, "bert").save_model_to_file(str(fused))
        if precision == "int8":
            path = Path(folder, "int8.onnx")
            quantize_dynamic(fused, path, per_channel=True, extra_options={"DefaultTensorType": 1})
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def open_vino(file: str, precision: str, calibration: list[Feed]) -> Model:
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    if precision == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset(calibration), model_type=nncf.ModelType.TRANSFORMER)
    # At int8 it chooses the type of the remaining operations itself.
    hint = {"float32": "f32", "bfloat16": "bf16"}.get(precision)
    request = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": hint} if hint else {}
    ).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def padded(texts: list[list[int]]) -> Feed:
    ids = np.zeros((len(texts), max(map(len, texts))), np.int64)
    for row, text in zip(ids, texts, strict=True):
        row[: len(text)] = text
    mask = np.arange(ids.shape[1]) < np.array(list(map(len, texts)))[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def embed(model: Model, feed: Feed) -> np.ndarray:
    sums = (feed["attention_mask"].astype(np.float32)[:, None] @ model(feed))[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def seconds(model: Model, feeds: list[Feed]) -> float:
    started = time.perf_counter()
    for feed in feeds:
        embed(model, feed)
    return time.perf_counter() - started


def batches(texts: list[list[int]]) -> list[Feed]:
    ordered = sorted(texts, key=len)
    return [padded(ordered[start : start + BATCH]) for start in range(0, len(ordered), BATCH)]


if __name__ == "__main__":
    runtime, precision, file, results = sys.argv[1:]
    job = json.load(sys.stdin)
    checked = [padded([text]) for text in job["checked"]]
    model = {"onnxruntime": onnx_runtime, "openvino": open_vino}[runtime](file, precision, checked)
    timed = {}
    for name, texts in job["workloads"].items():
        feeds = batches(texts)
        seconds(model, feeds)  # both runtimes prepare something for each new shape
        timed[name] = seconds(model, feeds)
    timed["query"] = statistics.median(seconds(model, [padded([job["query"]])]) for _ in range(200))
    Path(results).write_text(json.dumps([timed, [embed(model, feed)[0].tolist() for feed in checked]]))
