"""CPU scoring beside sentence-transformers' backends: speed, nDCG@10 and logit error.

Each query is one call, including tokenization. Contenders take turns on every query, and each peer runs at
its best batch size.
"""

import argparse
import sys

import numpy as np
from contenders import (
    PEER_DEFAULTS,
    PEERS,
    RESIFT,
    RESIFT_FP32,
    Contender,
    Response,
    WorkerSpec,
    print_header,
    print_row,
    run_interleaved,
)
from workload import compute_logit_errors, compute_ndcg, compute_top10_overlap, load_requests, select_evenly

from resift.models.options import DEFAULT_MODEL


def format_errors(logits: dict[str, np.ndarray], reference: dict[str, np.ndarray]) -> list[str]:
    error, relative_error = compute_logit_errors(logits, reference)
    return [
        f"{error:.3f}",
        f"{relative_error:.1%}",
        f"{compute_top10_overlap(logits, reference):.1%}",
    ]


def print_report(
    args: argparse.Namespace, contenders: dict[str, Contender], results: dict[str, dict[str, Response]]
) -> None:
    logits = {name: {key: value.logits for key, value in results[name].items()} for name in results}
    seconds = {name: [response.seconds for response in results[name].values()] for name in results}
    reference = logits.get(RESIFT_FP32) or logits.get(PEER_DEFAULTS)
    pair_count = sum(map(len, logits[RESIFT].values()))
    print(contenders[RESIFT].log_path.read_text())
    print(f"{len(logits[RESIFT])} queries, {pair_count} pairs")
    error_titles = ["Logit error", "Relative error", "Top 10 kept"] if reference else []
    print_header("Contender", "Batch", "Pairs/s", "Median ms", "resift's speedup", "nDCG@10", *error_titles)
    for name, contender in contenders.items():
        print_row(
            name,
            contender.batch_size if contender.spec.is_peer else "",
            f"{pair_count / sum(seconds[name]):.1f}",
            f"{1000 * np.median(seconds[name]):.0f}",
            f"{sum(seconds[name]) / sum(seconds[RESIFT]):.2f}x",
            f"{compute_ndcg(args.data, args.depth, logits[name]):.4f}",
            *(format_errors(logits[name], reference) if reference else ()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", default="trec-dl-2019", help="A path, or a name in the data directory.")
    parser.add_argument("--depth", type=int, default=100)
    parser.add_argument("--queries", type=int, help="Number of evenly spaced queries. Default: all.")
    parser.add_argument("--long", default="max", help="Use truncate for long pairs, as the peers do.")
    names = [RESIFT, RESIFT_FP32, *PEERS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="Beside resift.")
    args = parser.parse_args()

    requests = load_requests(args.data, args.depth)
    contenders = {}
    for name in dict.fromkeys([RESIFT, *args.only]):
        contender = Contender(WorkerSpec(name, args.model, args.long))
        if contender.is_supported:
            contender.tune_batch_size(list(requests.values())[-3:])
            contenders[name] = contender
        else:
            print(f"Skipping {name}: this CPU does not support its precision.", file=sys.stderr)
    functions = {name: contender.score_request for name, contender in contenders.items()}
    results = run_interleaved(functions, dict(select_evenly(requests.items(), args.queries)))
    print_report(args, contenders, results)


if __name__ == "__main__":
    main()
