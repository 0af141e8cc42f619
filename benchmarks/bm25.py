"""Time `resift retrieve` against bm25s on a generated corpus, and measure the memory of fetching passages.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install bm25s PyStemmer numba scipy
    python benchmarks/bm25.py /tmp/corpus --peer /tmp/peer/bin/python [--passages 1000000]

Each contender is a new process that goes from the same files to a run of 100 hits per query, with English
stop words and stemming. Only resift also writes its index and the passages to disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PEER_SETTINGS = ["numpy/numpy", "numpy/scipy", "numba/numpy", "numba/scipy"]
"""The settings of bm25s, as `backend/csc_backend`."""
STOP_WORDS = "the of and a to in is for that or it on are with as be by this at an not was if will"
SYLLABLES = [
    start + end for start in [*"bcdfghklmnprstvw", "st", "tr"] for end in [*"aeiou", "an", "er", "ol"]
]
ENDINGS = ["", "", "", "", "s", "ed", "ing", "ly", "ation", "ness"]

FETCH_SCRIPT = """
import sys, resift
collection = resift.load(sys.argv[1], candidates=sys.argv[2])
collection.passages(key for hits in collection.candidates.values() for key in hits)
"""


def generate_collection(directory: Path, passage_count: int, query_count: int) -> None:
    """Passages of about 60 words, from a million words by Zipf's law. A query is six words of one passage."""
    rng = np.random.default_rng(0)
    words = STOP_WORDS.split()
    for rank in range(1_000_000):
        syllables = rng.integers(len(SYLLABLES), size=2 + (rank > 3_000))
        words.append("".join(SYLLABLES[index] for index in syllables) + ENDINGS[rank % len(ENDINGS)])
    cumulative_weights = np.cumsum((np.arange(len(words)) + 2.7) ** -1.1)
    (directory / "qrels").mkdir(parents=True)
    with (
        (directory / "corpus.jsonl").open("w") as corpus,
        (directory / "queries.jsonl").open("w") as topics,
        (directory / "qrels" / "test.tsv").open("w") as qrels,
    ):
        for passage_index in range(passage_count):
            word_ids = np.searchsorted(
                cumulative_weights, rng.random(rng.integers(20, 101)) * cumulative_weights[-1]
            )
            text = [words[word_id] for word_id in word_ids.tolist()]
            print(
                json.dumps({"_id": f"p{passage_index}", "text": " ".join(text).capitalize() + "."}),
                file=corpus,
            )
            if passage_index % (passage_count // query_count) == 0:
                query = " ".join(rng.choice(text, 6, replace=False))
                print(json.dumps({"_id": f"q{passage_index}", "text": query}), file=topics)
                print(f"q{passage_index}\tp{passage_index}\t1", file=qrels)


def search_with_bm25s(directory: Path, output: Path, settings: str) -> None:
    import bm25s
    import Stemmer

    def read_records(name: str) -> tuple[list[str], list[str]]:
        ids = []
        texts = []
        with (directory / name).open() as file:
            for row in map(json.loads, file):
                ids.append(row["_id"])
                texts.append(row["text"])
        return ids, texts

    backend, csc_backend = settings.split("/")
    tokenizer_options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    ids, texts = read_records("corpus.jsonl")
    tokens = bm25s.tokenize(texts, **tokenizer_options)
    del texts
    index = bm25s.BM25(k1=1.2, b=0.75, backend=backend, csc_backend=csc_backend)
    index.index(tokens, show_progress=False)
    query_ids, queries = read_records("queries.jsonl")
    terms = bm25s.tokenize(queries, return_ids=False, **tokenizer_options)
    hit_indices, scores = index.retrieve(terms, k=100, n_threads=-1, show_progress=False)
    with output.open("w") as file:
        for query, rows, values in zip(query_ids, hit_indices.tolist(), scores.tolist(), strict=True):
            for rank, (row, score) in enumerate(zip(rows, values, strict=True), 1):
                print(query, "Q0", ids[row], rank, score, "bm25s", file=file)


def measure_command(name: str, command: list[object], run: Path | None = None) -> None:
    """Print the process's wall time and peak memory, and P@1 for the queries' source passages."""
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed")
    line = f"{name:32}{time.perf_counter() - start_time:7.1f} s{usage.ru_maxrss / 1024:7.0f} MB"
    if run:
        top_hits = [row for row in map(str.split, run.read_text().splitlines()) if row[3] == "1"]
        line += f"   P@1 {np.mean([row[0][1:] == row[2][1:] for row in top_hits]):.3f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="The collection. It is generated if absent.")
    parser.add_argument("--peer", help="A Python interpreter with bm25s installed.")
    parser.add_argument(
        "--settings", nargs="+", choices=PEER_SETTINGS, default=PEER_SETTINGS, help="The settings of bm25s."
    )
    parser.add_argument("--passages", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=1_000)
    parser.add_argument("--as-peer", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        search_with_bm25s(args.directory, args.as_peer, *args.settings)
        return
    if not args.directory.exists():
        generate_collection(args.directory, args.passages, args.queries)
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["RESIFT_CACHE"] = temporary_directory
        run = Path(temporary_directory, "run.trec")
        retrieve = [sys.executable, "-m", "resift", "retrieve", args.directory, "-o", run]
        measure_command("resift, index and search", retrieve, run)
        measure_command("resift, search a cached index", retrieve, run)
        measure_command(
            "resift, fetch a run's passages", [sys.executable, "-c", FETCH_SCRIPT, args.directory, run]
        )
        for settings in args.settings if args.peer else ():
            command = [args.peer, __file__, args.directory, "--as-peer", run, "--settings", settings]
            measure_command(f"bm25s, {settings}", command, run)


if __name__ == "__main__":
    main()
