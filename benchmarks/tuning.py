"""Whether the selection of `tune` meets its budget: tune, load the result, and time it on the test queries.

The exit status is 1 if a measured p95 exceeds its budget.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workload import DATA_DIRECTORY

import resift
from resift.data.trec import rank_passages
from resift.reporting.tables import Cell, Table

MODELS = ["cross-encoder/ms-marco-TinyBERT-L2-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]


def measure_p95(reranker: resift.Reranker, collection: resift.Collection) -> float:
    """In milliseconds, through the public call, after one query to warm up."""
    first_stage = collection.candidates or resift.retrieve(collection)
    texts = collection.passages({key for hits in first_stage.values() for key in hits})
    samples = []
    for query_id, hits in first_stage.items():
        ranking = rank_passages(hits)
        passages = [texts[key] for key in ranking]
        scores = [hits[key] for key in ranking]
        start_time = time.perf_counter()
        reranker.rerank(collection.queries[query_id], passages, 10, first_stage_scores=scores)
        samples.append(1000 * (time.perf_counter() - start_time))
    return float(np.quantile(samples[1:], 0.95))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="wikiqa", help="A path, or a collection in the data directory.")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--budgets-ms", nargs="+", type=float, default=[10, 30, 100])
    arguments = parser.parse_args()
    collection = resift.load(
        arguments.data if Path(arguments.data).exists() else DATA_DIRECTORY / arguments.data
    )
    rerankers = [resift.Reranker(model) for model in arguments.models]
    rows: list[list[Cell]] = []
    is_over_budget = False
    for budget_ms in arguments.budgets_ms:
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            result = resift.tune(collection, Path(directory, "tuned"), model=rerankers, budget_ms=budget_ms)
            seconds = time.perf_counter() - start_time
            p95_ms = measure_p95(resift.Reranker(Path(directory, "tuned")), collection)
        print(result, end="\n\n")
        is_over_budget |= p95_ms > budget_ms
        figures = [f"{value:.1f}" for value in (budget_ms, result.selected.p95_ms, p95_ms, seconds)]
        rows.append([f"{result.model}, {result.settings}", *figures])
    header = ["Selection", "Budget (ms)", "p95 in tune (ms)", "p95 on test queries (ms)", "Tuning time (s)"]
    print(Table(header, rows).render())
    sys.exit(is_over_budget)


if __name__ == "__main__":
    main()
