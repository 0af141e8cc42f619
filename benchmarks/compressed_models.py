"""Quality against latency of compressed models, alone and with the cascade, beside smaller public models.

Each case compresses the default model on training queries, and measures the top 10 on test queries. All
contenders take turns on every query. The same command resumes; delete a case's JSON file to measure it again.
With long passages and the default depth, measuring a case takes over an hour on two cores.
"""

import argparse
import json
import logging
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from workload import DATA_DIRECTORY, compute_ndcg, load_requests, select_evenly

import resift
from resift.cascade.store import load_cascade
from resift.compression.options import CompressionOptions
from resift.fileio import atomic_write
from resift.models.options import DEFAULT_MODEL
from resift.reporting.plots import open_figure
from resift.reporting.tables import Table

PUBLIC_MODELS = ["cross-encoder/ms-marco-MiniLM-L4-v2", "cross-encoder/ms-marco-MiniLM-L2-v2"]
MAX_SECONDS = 30 * 60


class Case(NamedTuple):
    training_data: str
    test_data: str
    speedup: float
    judgments: bool
    min_change: float
    """The target: the change in nDCG@10 must exceed it."""


CASES = {
    "medquad": Case("medquad", "medquad", 2, False, -0.01),
    "scifact": Case("scifact", "scifact", 2, False, -0.01),
    "trec-dl-2019": Case("msmarco-top20", "trec-dl-2019", 2, False, -0.01),
    "medquad-judged": Case("medquad", "medquad", 3, True, 0),
}


def load_contenders(case: Case, directory: Path, args: argparse.Namespace) -> dict[str, Any]:
    """By name, a reranker and whether it uses the cascade. The cascade is fitted on training queries."""
    contenders = {}
    for name, model in (("original", DEFAULT_MODEL), ("compressed", directory)):
        ranker = resift.Reranker(model, device="cpu")
        contenders[name] = ranker, False
        if args.cascade:
            try:
                load_cascade(ranker.info, ranker.scorer.model.checkpoint.location)
            except resift.ResiftError:
                resift.calibrate(
                    DATA_DIRECTORY / case.training_data, model=ranker, depth=args.depth, split="train"
                )
            contenders[f"{name} + cascade"] = ranker, True
    for model in args.public_models:
        try:
            contenders[model.rpartition("/")[2]] = resift.Reranker(model, device="cpu"), False
        except resift.ResiftError as error:
            print(f"Skipping {model}: {error}")
    return contenders


def measure_case(name: str, args: argparse.Namespace) -> dict[str, Any]:
    case = CASES[name]
    directory = args.output / name
    if not directory.exists():
        options = {
            "speedup": case.speedup,
            "judgments": case.judgments,
            "training_tokens": args.training_tokens,
        }
        print(resift.compress(DATA_DIRECTORY / case.training_data, directory, device="cpu", **options))
    contenders = load_contenders(case, directory, args)
    requests = select_evenly(load_requests(case.test_data, args.depth).items(), args.queries)
    seconds = dict.fromkeys(contenders, 0.0)
    logits: dict[str, dict[str, np.ndarray]] = {contender: {} for contender in contenders}
    for index, (query_id, request) in enumerate([requests[0], *requests]):
        for contender, (ranker, cascade) in contenders.items():
            start_time = time.perf_counter()
            hits = ranker.rerank(request.query, request.passages, 10, cascade=cascade)
            seconds[contender] += (time.perf_counter() - start_time) * bool(index)  # The first is a warmup.
            row = logits[contender][query_id] = np.full(len(request.passages), -np.inf)
            row[[hit.index for hit in hits]] = [hit.logit for hit in hits]
    return {
        "queries": len(requests),
        "compression_seconds": json.loads((directory / "training.json").read_bytes())["seconds"],
        "points": {
            contender: (
                1000 * seconds[contender] / len(requests),
                compute_ndcg(case.test_data, args.depth, rows),
            )
            for contender, rows in logits.items()
        },
    }


def print_case(name: str, result: dict[str, Any]) -> None:
    case = CASES[name]
    original_latency, original_ndcg = result["points"]["original"]
    rows = [
        [
            contender,
            f"{latency:.1f}",
            f"{original_latency / latency:.2f}",
            ndcg,
            f"{ndcg - original_ndcg:+.4f}",
        ]
        for contender, (latency, ndcg) in result["points"].items()
    ]
    latency, ndcg = result["points"]["compressed"]
    checks = {
        f"{case.speedup:g}x the speed": original_latency / latency >= case.speedup,
        f"nDCG@10 change above {case.min_change:g}": ndcg - original_ndcg > case.min_change,
        f"at most 30 minutes ({result['compression_seconds'] / 60:.1f} in its last session)": (
            result["compression_seconds"] <= MAX_SECONDS
        ),
    }
    print(f"\n{name}, {result['queries']} test queries")
    print(Table(["Model", "ms per query", "Speed", "nDCG@10", "Change"], rows).render())
    for target, is_met in checks.items():
        print(f"{'Met' if is_met else 'NOT MET'}: {target}")


def draw_plot(results: dict[str, dict[str, Any]], path: Path) -> None:
    with open_figure(path, height=3 * len(results)) as figure:
        for axes, (name, result) in zip(
            figure.subplots(len(results), squeeze=False)[:, 0], results.items(), strict=True
        ):
            for contender, point in result["points"].items():
                axes.plot(*point, "s" if "cascade" in contender else "o", label=contender)
            axes.set(title=name, xlabel="Latency (ms per query)", ylabel="nDCG@10", xlim=(0, None))
            axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="Directory for the models, the results and the plot.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--training-tokens", type=int, default=CompressionOptions.training_tokens)
    parser.add_argument("--queries", type=int, help="Number of test queries. Default: all.")
    parser.add_argument("--depth", type=int, default=100)
    parser.add_argument("--cascade", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--public-models", nargs="*", default=PUBLIC_MODELS)
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("resift").setLevel(logging.INFO)
    results = {}
    for name in args.cases:
        # Each case fits its own cascade to the original, and none replaces the user's.
        os.environ["RESIFT_DATA"] = str(args.output / f"{name}-data")
        path = args.output / f"{name}-depth-{args.depth}-queries-{args.queries or 'all'}.json"
        if not path.exists():
            result = measure_case(name, args)
            with atomic_write(path) as temporary_path:
                temporary_path.write_text(json.dumps(result))
        results[name] = json.loads(path.read_bytes())
        print_case(name, results[name])
    draw_plot(results, args.output / "compression.png")


if __name__ == "__main__":
    main()
