"""Times flan-t5-base over HTTP, beside CTranslate2 in-process. Run it as `python -m benchmarks.seq2seq`."""

import json
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from transformers import AutoTokenizer

from benchmarks import embeddings, servers
from benchmarks.peers import parse_arguments, run_peer
from tailrace.models.hub import download

MODEL = "google/flan-t5-base"
# A reply that went round in circles would flatter drafts from lookup.
SETTINGS = {"max_tokens": 64, "no_repeat_ngram_size": 3, "temperature": 0}
WARM_UP = "Translate to German: The mill stands by the river."
REQUESTS = {"1": 8, "16": 48}  # by clients
FLOORS = {"1": 1.0, "16": 1.5}
PRECISIONS = ("float32", "int8")  # CTranslate2 has no bfloat16 on a CPU


def workloads() -> dict[str, list[str]]:
    """Translations and summaries in turn, greedy and to their own ends. No prompt comes twice."""
    texts = embeddings.workloads()
    prompts = (
        prompt
        for sentence, passage in zip(texts["sentences"], texts["passages"], strict=False)
        for prompt in (f"Translate to German: {sentence}", f"Summarize: {passage}")
    )
    return {clients: [next(prompts) for _ in range(count)] for clients, count in REQUESTS.items()}


def ours(precision: str, prompts: dict[str, list[str]]) -> dict[str, float]:
    with servers.tailrace(MODEL, embeddings.OURS[precision]) as server:

        def complete(prompt: str) -> int:
            body = json.dumps({"prompt": prompt} | SETTINGS).encode()
            request = Request(f"{server.url}/v1/completions", body, {"Content-Type": "application/json"})
            with urlopen(request) as response:
                return json.load(response)["usage"]["completion_tokens"]

        servers.settle(server.process)
        complete(WARM_UP)
        rates = {}
        for clients, some in prompts.items():
            with ThreadPoolExecutor(int(clients)) as pool:
                started = time.perf_counter()
                rates[clients] = sum(pool.map(complete, some)) / (time.perf_counter() - started)
        return rates


def main() -> None:
    arguments, folder, prompts = parse_arguments(__doc__), download(MODEL), workloads()
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def pieces(prompt: str) -> list[str]:
        return tokenizer.convert_ids_to_tokens(tokenizer.encode(prompt))

    sources = {clients: list(map(pieces, some)) for clients, some in prompts.items()}
    job = {"workloads": sources, "warm_up": pieces(WARM_UP)} | SETTINGS
    converted = servers.Model(MODEL, folder, float32=True).converted("ctranslate2", "fp32")
    results = defaultdict(list)
    for _ in range(arguments.rounds):
        for precision in PRECISIONS:
            results["tailrace", precision].append(ours(precision, prompts))
            results["ctranslate2", precision].append(
                run_peer(arguments.peers, "ctranslate2_worker.py", [folder, converted, precision], job)
            )

    print("| Precision | Clients | tailrace, tokens/s | CTranslate2 | Ratio | Floor |")
    print("|---" * 6 + "|")
    met = True
    for precision in PRECISIONS:
        for clients, floor in FLOORS.items():
            own, peer = (
                statistics.median(rates[clients] for rates in results[name, precision])
                for name in ("tailrace", "ctranslate2")
            )
            print(f"| {precision} | {clients} | {own:.1f} | {peer:.1f} | {own / peer:.2f} | {floor} |")
            met &= own / peer >= floor
    if not met:
        sys.exit("A floor is not met.")


if __name__ == "__main__":
    main()
