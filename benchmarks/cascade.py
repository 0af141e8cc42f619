"""Quality against latency for the top 10 of 100: the cascade, smaller depths, and the fastest peer.

The cascade is fitted on other queries than it is measured on. All contenders take turns on every query.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import numpy as np
from cases import Case
from contenders import (
    PEERS,
    RESIFT,
    Contender,
    Response,
    WorkerSpec,
    print_header,
    print_row,
    run_interleaved,
)
from peer_environments import RESIFT_VARIABLES
from peer_search import PeerSearch
from workload import (
    DATA_DIRECTORY,
    Request,
    compute_ndcg,
    compute_top10_overlap,
    load_collection,
    load_requests,
    select_evenly,
)

from resift.reporting.plots import BLUE, ORANGE, open_figure

DEPTH = 100


class Point(NamedTuple):
    milliseconds: float
    ndcg: float


def start_with_cascade(stack: ExitStack, data: str, query_count: int, keep: float) -> Contender:
    """The cascade is fitted in a temporary data directory, so the user's own is not replaced."""
    variables = {"RESIFT_DATA": stack.enter_context(tempfile.TemporaryDirectory())}
    command = [sys.executable, "-m", "resift", "calibrate", DATA_DIRECTORY / data, "--long", "truncate"]
    command += ["--device", "cpu", "--queries", str(query_count), "--keep", str(keep), "--overwrite"]
    subprocess.run(command, env=RESIFT_VARIABLES | variables, check=True)
    return stack.enter_context(closing(Contender(WorkerSpec(RESIFT), variables)))


def score_prefix(contender: Contender, depth: int, request: Request) -> Response:
    return contender.score_request(Request(request.query, request.passages[:depth]))


def print_report(data: str, results: dict[str, dict[str, Response]], peer_name: str) -> dict[str, Point]:
    logits = {name: {key: value.logits for key, value in results[name].items()} for name in results}
    points = {
        name: Point(
            1000 * fmean(value.seconds for value in results[name].values()),
            compute_ndcg(data, DEPTH, logits[name]),
        )
        for name in results
    }
    print_header("Method", "ms per query", "Speedup over the peer", "nDCG@10", "Top 10 kept")
    for name, point in points.items():
        speedup = points[peer_name].milliseconds / point.milliseconds
        overlap = compute_top10_overlap(logits[name], logits[f"depth {DEPTH}"])
        print_row(
            name, f"{point.milliseconds:,.0f}", f"{speedup:.2f}x", f"{point.ndcg:.4f}", f"{overlap:.1%}"
        )
    return points


def plot_points(points: dict[str, Point], peer_name: str, path: str) -> None:
    depth_points = {name: point for name, point in points.items() if name.startswith("depth")}
    cascade_names = [name for name in points if name.startswith("cascade")]
    with open_figure(path, height=3.6) as figure:
        axes = figure.subplots()
        axes.plot(*np.transpose(list(depth_points.values())), "o-", color=BLUE, label="resift")
        for name, marker in zip(cascade_names, cycle("*D^")):
            axes.plot(*points[name], marker, color=ORANGE, markersize=10, label=f"resift's {name}")
        axes.plot(
            *points[peer_name], "s", color="gray", label="sentence-transformers' fastest setting, depth 100"
        )
        for name, point in depth_points.items():
            axes.annotate(name, point, xytext=(6, -12), textcoords="offset points", color=BLUE)
        axes.set(xlabel="Milliseconds per query", ylabel="nDCG@10", xlim=0)
        axes.margins(y=0.1)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, loc="lower right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="trec-dl-2019", help="The collection to measure on.")
    parser.add_argument("--queries", type=int, default=43, help="Number of evenly spaced queries.")
    parser.add_argument("--fit", default="trec-dl-2020", help="The collection to fit on; dev is preferred.")
    parser.add_argument("--fit-queries", type=int, default=100)
    parser.add_argument("--keep", type=float, nargs="+", default=[0.95, 0.9])
    parser.add_argument("--depths", type=int, nargs="+", default=[DEPTH, 50, 30, 10])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="Settings to search.")
    parser.add_argument("--plot", help="Path of an image to write.")
    args = parser.parse_args()
    if args.fit == args.data and "dev" not in load_collection(args.data).splits:
        parser.error(f"--data={args.data} has no dev split, so --fit must be another collection.")

    case = Case(DEPTH, args.queries, args.data)
    with ExitStack() as stack:
        search = stack.enter_context(PeerSearch(args.peers))
        peer = case.find_fastest_peer(search)
        peer_name = f"{peer.spec.name}, batch {peer.batch_size}"
        functions = {peer_name: peer.score_request}
        for keep in args.keep:
            contender = start_with_cascade(stack, args.fit, args.fit_queries, keep)
            functions[f"cascade, keep {keep}"] = partial(contender.score_request, top_k=10)
        for depth in dict.fromkeys([DEPTH, *args.depths]):
            functions[f"depth {depth}"] = partial(score_prefix, contender, depth)
        run_interleaved(functions, dict(enumerate(case.load_warmup_requests())))
        requests = select_evenly(load_requests(args.data, DEPTH).items(), args.queries)
        points = print_report(args.data, run_interleaved(functions, dict(requests)), peer_name)
    if args.plot:
        plot_points(points, peer_name, args.plot)


if __name__ == "__main__":
    main()
