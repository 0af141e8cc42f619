"""Named cases of CPU scoring, each beside the fastest peer for it.

The peer's setting and batch size are selected on other queries than those timed. resift and the peer then
take turns on each query. Both are warmed up first, except as commands, where the whole process is timed.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

from contenders import (
    COOLDOWN_SECONDS,
    DEFAULT_BATCH_SIZE,
    PEER_DEFAULTS,
    PEERS,
    RESIFT,
    Contender,
    WorkerSpec,
    encode_request,
    print_header,
    print_row,
    run_interleaved,
)
from peer_environments import RESIFT_VARIABLES
from peer_search import PeerSearch
from serving_client import RESIFT_SERVE_COMMAND, run_closed_loop, start_server
from serving_peers import FASTEST_PEER_SERVER, build_peer_commands
from workload import Request, load_requests, select_evenly

from resift.models.options import DEFAULT_MODEL

MULTILINGUAL_MODEL = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
BASE_MODEL = "cross-encoder/ms-marco-electra-base"
MAX_DEPTH = 100

type Timers = dict[str, Callable[[Request], float]]
"""Per contender, a function that returns the seconds that a request takes."""


@dataclass(frozen=True)
class Case:
    passage_count: int
    query_count: int
    data: str = "trec-dl-2019"
    interface: str = "python"
    model: str = DEFAULT_MODEL
    thread_count: int = 2

    def load_timed_requests(self) -> list[Request]:
        """A query with too few candidates is padded with those of the following queries."""
        requests = list(load_requests(self.data, min(self.passage_count, MAX_DEPTH)).values())
        indices = select_evenly(range(len(requests)), self.query_count)
        return [_pad_request(requests, index, self.passage_count) for index in indices]

    def load_warmup_requests(self) -> list[Request]:
        """From 3 to 20 other queries of the same kind."""
        depth = min(self.passage_count, MAX_DEPTH)
        data = "trec-dl-2020" if self.data == "trec-dl-2019" else self.data
        requests = list(load_requests(data, depth).values())
        timed_queries = {request.query for request in self.load_timed_requests()}
        indices = (index for index, request in enumerate(requests) if request.query not in timed_queries)
        query_count = max(3, min(20, 60 // depth))
        return [_pad_request(requests, index, depth) for index in select_evenly(indices, query_count)]

    def find_fastest_peer(self, search: PeerSearch) -> Contender:
        return search.find_fastest_peer(self.model, self.thread_count, self.load_warmup_requests())


# Cases with the same model and thread count are adjacent, so that they share processes.
CASES = {
    "top-100": Case(100, 43),
    "top-10": Case(10, 43),
    "one-pair": Case(1, 43),
    "top-1000": Case(1000, 2),
    "sentences": Case(100, 20, "wikiqa"),
    "long-pairs": Case(20, 12, "scifact"),
    "long-answers": Case(10, 12, "mediqa-2019"),
    "antique": Case(50, 20, "antique"),
    "nfcorpus": Case(20, 12, "nfcorpus"),
    "command-10": Case(10, 3, interface="command"),
    "command-1000": Case(1000, 1, interface="command"),
    "http-10": Case(10, 43, interface="http"),
    "http-100": Case(100, 10, interface="http"),
    "one-thread-100": Case(100, 8, thread_count=1),
    "one-thread-10": Case(10, 43, thread_count=1),
    "multilingual": Case(50, 8, model=MULTILINGUAL_MODEL),
    "base": Case(20, 6, model=BASE_MODEL),
}


def _pad_request(requests: list[Request], index: int, passage_count: int) -> Request:
    rotated = requests[index:] + requests[:index]
    passages = dict.fromkeys(passage for request in rotated for passage in request.passages)
    return Request(requests[index].query, list(passages)[:passage_count])


@contextmanager
def open_python_timers(case: Case, search: PeerSearch) -> Iterator[Timers]:
    peer = case.find_fastest_peer(search)
    contender = search.get_contender(replace(peer.spec, name=RESIFT))
    yield {
        RESIFT: lambda request: contender.score_request(request).seconds,
        f"{peer.spec.name}, batch {peer.batch_size}": lambda request: peer.score_request(request).seconds,
    }


@contextmanager
def open_command_timers(case: Case, search: PeerSearch) -> Iterator[Timers]:
    """The peers have no command, so theirs is the worker script, which loads an export and scores."""

    def time_process(command: list[str], stdin: str, variables: dict[str, str]) -> float:
        offline_variables = variables | {"HF_HUB_OFFLINE": "1"}
        start_time = time.perf_counter()
        subprocess.run(
            command, input=stdin, text=True, env=offline_variables, capture_output=True, check=True
        )
        return time.perf_counter() - start_time

    def time_resift(request: Request) -> float:
        command = [sys.executable, "-m", "resift", "rerank", "--model", case.model, "--long", "truncate"]
        command += ["--json", request.query, "-"]
        return time_process(command, "\n".join(request.passages), RESIFT_VARIABLES)

    def time_peer(spec: WorkerSpec, batch_size: int, request: Request) -> float:
        return time_process(spec.build_command(), encode_request(request, batch_size), spec.variables)

    peer = case.find_fastest_peer(search)
    time_resift(case.load_warmup_requests()[0])  # Fills the caches, as the search has done for the peer.
    timers = {
        RESIFT: time_resift,
        f"{peer.spec.name}, batch {peer.batch_size}": partial(time_peer, peer.spec, peer.batch_size),
    }
    if case.passage_count < MAX_DEPTH:
        # The PyTorch backend imports fewer modules, which may outweigh its slower scoring.
        timers[PEER_DEFAULTS] = partial(time_peer, replace(peer.spec, name=PEER_DEFAULTS), DEFAULT_BATCH_SIZE)
    yield timers


@contextmanager
def open_http_timers(case: Case, peer_server: str) -> Iterator[Timers]:
    def time_request(url: str, request: Request) -> float:
        time.sleep(COOLDOWN_SECONDS)
        return asyncio.run(run_closed_loop(url, [request], 1))[0]

    commands = {
        RESIFT: [*RESIFT_SERVE_COMMAND, "--model", case.model, "--long", "truncate"],
        peer_server: build_peer_commands(case.model)[peer_server],
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(start_server(name, commands[name])) for name in commands}
        yield {name: partial(time_request, server.url) for name, server in servers.items()}


def time_case(case: Case, timers: Timers) -> dict[str, float]:
    """Each contender's mean seconds per request."""
    if case.interface != "command":
        run_interleaved(timers, dict(enumerate(case.load_warmup_requests())))
    results = run_interleaved(timers, dict(enumerate(case.load_timed_requests())))
    return {name: fmean(seconds.values()) for name, seconds in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="Default: all.")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="Settings to search.")
    parser.add_argument("--peer-server", default=FASTEST_PEER_SERVER, help="See `serving.py --survey`.")
    args = parser.parse_args()

    print_header("Case", "resift, ms", "Pairs/s", "Peer, ms", "Speedup", "Peer")
    with PeerSearch(args.peers) as search:
        timer_factories = {
            "python": partial(open_python_timers, search=search),
            "command": partial(open_command_timers, search=search),
            "http": partial(open_http_timers, peer_server=args.peer_server),
        }
        for case_name in args.cases or CASES:
            case = CASES[case_name]
            with timer_factories[case.interface](case) as timers:
                seconds = time_case(case, timers)
            resift_seconds = seconds.pop(RESIFT)
            peer_name = min(seconds, key=seconds.get)
            print_row(
                case_name,
                f"{1000 * resift_seconds:,.1f}",
                f"{case.passage_count / resift_seconds:,.1f}",
                f"{1000 * seconds[peer_name]:,.1f}",
                f"{seconds[peer_name] / resift_seconds:.2f}x",
                peer_name,
            )


if __name__ == "__main__":
    main()
