"""Runs in the peers' environment: times CTranslate2 on the tokens that it reads from its input."""

import json
import os
import sys
import time
from pathlib import Path

import ctranslate2

if __name__ == "__main__":
    model, converted, precision, results = sys.argv[1:]
    if not Path(converted, "model.bin").exists():
        ctranslate2.converters.TransformersConverter(model).convert(converted, force=True)
    job, threads = json.load(sys.stdin), len(os.sched_getaffinity(0))
    translator = ctranslate2.Translator(converted, compute_type=precision, intra_threads=threads)
    options = {
        "beam_size": 1,
        "max_decoding_length": job["max_tokens"],
        "no_repeat_ngram_size": job["no_repeat_ngram_size"],
        "return_end_token": True,
    }
    translator.translate_batch([job["warm_up"]], **options)
    rates = {}
    for clients, sources in job["workloads"].items():
        started = time.perf_counter()
        # It gets all the prompts at once, and sorts them by length into batches.
        replies = translator.translate_batch(sources, max_batch_size=int(clients), **options)
        rates[clients] = sum(len(reply.hypotheses[0]) for reply in replies) / (time.perf_counter() - started)
    Path(results).write_text(json.dumps(rates))
