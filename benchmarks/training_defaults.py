"""Whether default training on a small collection does harm, gains, and keeps hits at min_score=0.5.

Each collection is trained on with each seed, and its test queries are compared with the starting model's.
It reads test splits, so it checks the defaults and must not select them. The same command resumes. The whole
run takes about 40 minutes on two cores.
"""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
from workload import DATA_DIRECTORY

import resift
from resift.data.splits import partition_queries, select_fold_texts
from resift.data.trec import Run
from resift.evaluation.significance import ALPHA, estimate_across_seeds
from resift.models.options import DEFAULT_MODEL, ModelOptions
from resift.reporting.comparison import format_verdict
from resift.reporting.tables import Table
from resift.training.score_scale import summarize_logits
from resift.training.validation import ValidationSet

COLLECTIONS = ["antique", "wikiqa", "mediqa-2019", "medquad"]
MEASURE = "nDCG@10"
FOLD_COUNT = 2
"""Each fold of antique then trains on 100 queries."""
MIN_HIT_RATIO = 0.8
"""Hits have collapsed if a seed keeps one for less than this multiple of the starting model's queries."""


def iterate_folds(name: str) -> Iterator[tuple[resift.Collection, resift.Collection]]:
    """The training and the test queries. A collection with one split is cross-validated."""
    test = resift.load(DATA_DIRECTORY / name)
    if "train" in test.splits:
        yield resift.load(DATA_DIRECTORY / name, purpose="train"), test
        return
    for fold_index in range(FOLD_COUNT):
        held_out, rest = partition_queries(
            test, select_fold_texts(test.queries.values(), fold_index, FOLD_COUNT)
        )
        yield rest, held_out


def measure_model(name: str, seed: int | None, args: argparse.Namespace) -> tuple[dict[str, float], float]:
    """The measure per test query, and the fraction of them with a hit. None is the starting model."""
    values: dict[str, float] = {}
    logits: Run = {}
    for fold_index, (training, test) in enumerate(iterate_folds(name)):
        directory = args.output / f"{name}-fold-{fold_index}-seed-{seed}"
        if seed is not None and not directory.exists():
            query_count = 100 if name == "medquad" else None
            print(resift.train(training, directory, model=args.model, seed=seed, num_queries=query_count))
        test_set = ValidationSet.from_collection("test", test, args.depth, len(test.queries))
        options = ModelOptions(args.model if seed is None else str(directory))
        fold_logits = test_set.score_model(options, Path(f"{directory}.scores"))
        values |= test_set.evaluate_run(test_set.rerank_first_stage(fold_logits), MEASURE).per_query[MEASURE]
        logits |= fold_logits
    return values, summarize_logits(logits).hit_fraction


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="Directory for the models and their scores.")
    parser.add_argument("--collections", nargs="+", default=COLLECTIONS, metavar="NAME")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--depth", type=int, default=20)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("resift").setLevel(logging.INFO)
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    verdicts = []
    hit_checks = []
    for name in args.collections:
        start_values, start_hits = measure_model(name, None, args)
        values, hits = zip(*(measure_model(name, seed, args) for seed in range(args.seeds)), strict=True)
        change = estimate_across_seeds(
            np.array([[run[query_id] - start for query_id, start in start_values.items()] for run in values])
        )
        verdicts.append(format_verdict(change.p < ALPHA, change.mean, change.detectable, change.p))
        hit_checks.append(min(hits) >= MIN_HIT_RATIO * start_hits)
        interval = f"{change.mean:+.4f} ({change.low:+.4f} to {change.high:+.4f})"
        hit_fractions = f"{start_hits:.0%}; " + ", ".join(f"{fraction:.0%}" for fraction in hits)
        rows.append([name, fmean(start_values.values()), interval, hit_fractions, verdicts[-1]])
    print(Table(["Collection", "Start", "Change", "Hits: start; seeds", "Verdict"], rows).render())
    checks = {
        "no collection is significantly worse": "worse" not in verdicts,
        "at least two are significantly better": verdicts.count("better") >= 2,
        "the hits at min_score=0.5 do not collapse": all(hit_checks),
    }
    for target, is_met in checks.items():
        print(f"{'Met' if is_met else 'NOT MET'}: {target}")


if __name__ == "__main__":
    main()
