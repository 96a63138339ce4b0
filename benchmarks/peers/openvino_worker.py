"""Runs in OpenVINO's environment: a job on each line of input, its traces on a line of output."""

import json
import sys
from dataclasses import asdict

import numpy as np
import openvino
import openvino_genai as genai

from tailrace.server.bench.stepped import SteppedTarget
from tailrace.server.bench.workloads import TEMPERATURE, TOP_K, BenchError, DrawnWorkload


class Pipeline(SteppedTarget):
    def __init__(self, folder: str, precision: str, cache_gib: int) -> None:
        super().__init__()
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 512
        scheduler.cache_size = cache_gib
        properties = {"INFERENCE_PRECISION_HINT": precision, "KV_CACHE_PRECISION": precision}
        self._pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._handles: dict[int, genai.GenerationHandle] = {}

    def add(self, id: int, prompt: list[int], output_tokens: int) -> None:
        config = genai.GenerationConfig(
            max_new_tokens=output_tokens,
            ignore_eos=True,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            rng_seed=id,
        )
        self._handles[id] = self._pipeline.add_request(id, openvino.Tensor(np.array([prompt])), config)

    def step(self) -> dict[int, int]:
        if not self._pipeline.has_non_finished_requests():
            raise BenchError("OpenVINO ended a request early.")
        self._pipeline.step()
        counts = {}
        for id, handle in list(self._handles.items()):
            if handle.can_read() and (count := sum(len(out.generated_ids) for out in handle.read().values())):
                counts[id] = count
            if handle.get_status() != genai.GenerationStatus.RUNNING and not handle.can_read():
                del self._handles[id]
        return counts


if __name__ == "__main__":
    pipeline = Pipeline(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    print("ready", flush=True)
    for line in sys.stdin:
        traces = pipeline.run(DrawnWorkload(**json.loads(line)), lambda tokens: None)
        print(json.dumps([asdict(trace) for trace in traces]), flush=True)
