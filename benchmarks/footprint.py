"""The time from process start to a first result, and the peak memory of scoring."""

import argparse
import resource
import subprocess
import sys
import time
from collections import defaultdict

import numpy as np
from peer_environments import RESIFT_VARIABLES
from workload import load_collection

import resift
from resift.models.options import DEFAULT_MODEL

QUERY = "how to brew green tea"
PASSAGES = ["Steep it for two minutes.", "Kites need wind."]
PYTHON_ARGUMENTS = {
    "resift, Python": ["-c", f"import resift; resift.Reranker().rerank{QUERY, PASSAGES}"],
    "resift, command line": ["-m", "resift", "rerank", QUERY, "-"],
    "sentence-transformers": [
        "-c",
        f"from sentence_transformers import CrossEncoder; "
        f"CrossEncoder({DEFAULT_MODEL!r}).rank{QUERY, PASSAGES}",
    ],
}
MAX_WORD_COUNT = 2000


def measure_startup(round_count: int = 5) -> None:
    resift.Reranker()  # Fills the caches.
    seconds = defaultdict(list)
    variables = RESIFT_VARIABLES | {"HF_HUB_OFFLINE": "1"}  # Otherwise the peer sends requests to the hub.
    stdin = "\n".join(PASSAGES).encode()
    for _ in range(round_count):
        for name, arguments in PYTHON_ARGUMENTS.items():
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], input=stdin, env=variables, capture_output=True, check=True
            )
            seconds[name].append(time.perf_counter() - start_time)
    for name, samples in seconds.items():
        print(f"{name}: {np.median(samples):.2f} s")


def measure_memory(pair_count: int = 100_000) -> None:
    """Calls of 1 to 200 passages, each a slice of real text with 1 to 2,000 words (median 25)."""
    rng = np.random.default_rng(0)
    collection = load_collection("trec-dl-2019")
    words = " ".join(text for _, text in collection.corpus).split()
    queries = list(collection.queries.values())
    reranker = resift.Reranker(device="cpu")
    scored_count = 0
    for report_count in range(pair_count // 10, pair_count + 1, pair_count // 10):
        while scored_count < report_count:
            lengths = rng.lognormal(np.log(25), 1.1, rng.integers(1, 201)).clip(1, MAX_WORD_COUNT).astype(int)
            starts = rng.integers(len(words) - MAX_WORD_COUNT, size=len(lengths))
            passages = [
                " ".join(words[start:stop]) for start, stop in zip(starts, starts + lengths, strict=True)
            ]
            reranker.rerank(queries[scored_count % len(queries)], passages)
            scored_count += len(passages)
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{scored_count:,} pairs: peak memory {peak_megabytes} MB", flush=True)


def main() -> None:
    measurements = {"start-up": measure_startup, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    measurements[parser.parse_args().measurement]()


if __name__ == "__main__":
    main()
