"""Overloads `resift serve`. Every request must get its correct scores in time, or status 429.

Requests arrive as a Poisson process, independent of the responses. Each has 1 to 100 passages, from five
words to several windows long. Meanwhile, other clients stall in large uploads or never read their replies.
The server's memory is printed periodically.
"""

import argparse
import asyncio
import json
import socket
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
import psutil
from serving_client import (
    RESIFT_SERVE_COMMAND,
    HttpResponse,
    Server,
    open_session,
    record_health_latencies,
    run_closed_loop,
    send_request,
    start_server,
)
from workload import Request, load_requests

import resift
from resift.models.options import DEFAULT_MODEL

SCORE_TOLERANCE = 1e-4
STALL_INTERVAL_SECONDS = 10


class Expectation(NamedTuple):
    scores: list[float]
    own_seconds: float
    """The library's time for the request alone."""


@dataclass
class Statistics:
    max_wait: float
    outcome_counts: Counter = field(default_factory=Counter)
    """By "correct", "incorrect", "late", or the status of a failed request."""
    character_counts: Counter = field(default_factory=Counter)
    """By status."""
    latencies: list[float] = field(default_factory=list)
    max_error: float = 0
    max_delay: float = 0

    def add_response(self, request: Request, response: HttpResponse, expected: Expectation) -> None:
        self.character_counts[response.status] += sum(map(len, request.passages))
        if response.status != 200:
            self.outcome_counts[response.status] += 1
            return
        error = np.abs(np.subtract(response.scores, expected.scores)).max()
        self.max_error = max(self.max_error, error)
        self.latencies.append(response.seconds)
        delay = response.seconds - expected.own_seconds
        self.max_delay = max(self.max_delay, delay)
        timeliness = "correct" if delay <= self.max_wait else "late"
        self.outcome_counts[timeliness if error < SCORE_TOLERANCE else "incorrect"] += 1

    def print_summary(self) -> None:
        rejected_fraction = self.character_counts[429] / self.character_counts.total()
        print(f"Outcomes: {dict(self.outcome_counts)}. Maximum score error: {self.max_error:.1e}.")
        print(f"The longest latency beyond a request's own work was {self.max_delay:.2f} s.")
        print(f"Rejected requests held {rejected_fraction:.0%} of the text.")
        print(
            "Accepted requests: p50 {:.1f} s, p99 {:.1f} s.".format(*np.percentile(self.latencies, [50, 99]))
        )


def generate_requests(sources: list[Request], count: int) -> list[Request]:
    rng = np.random.default_rng(0)

    def generate_passage(passages: list[str]) -> str:
        text = " ".join(rng.choice(passages, rng.choice([1, 6, 20], p=[0.94, 0.05, 0.01])))
        return " ".join(text.split()[:5]) if rng.random() < 0.2 else text

    return [
        Request(query, [generate_passage(passages) for _ in range(rng.choice([1, 10, 30, 100]))])
        for query, passages in (sources[index] for index in rng.integers(len(sources), size=count))
    ]


def compute_expectation(reranker: resift.Reranker, request: Request) -> Expectation:
    start_time = time.perf_counter()
    hits = sorted(reranker.rerank(*request), key=lambda hit: hit.index)
    return Expectation([hit.score for hit in hits], time.perf_counter() - start_time)


async def run_stalled_clients(url: str) -> None:
    """Until cancelled, open uploads that stop one byte short, and requests whose replies are never read."""
    document = {"text": "tea", "id": "a" * 8_000_000}
    echo_body = json.dumps({"query": "tea", "documents": [document], "return_documents": True}).encode()
    head = b"POST /rerank HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    messages = [head % 2**25 + b" " * (2**25 - 1), head % len(echo_body) + echo_body]
    address = urlsplit(url)
    with ExitStack() as stack:
        while True:
            for message in messages:
                connection = stack.enter_context(socket.create_connection((address.hostname, address.port)))
                connection.setblocking(False)
                with suppress(ConnectionError):
                    await asyncio.get_running_loop().sock_sendall(connection, message)
            await asyncio.sleep(STALL_INTERVAL_SECONDS)


async def run_open_loop(
    server: Server,
    requests: list[Request],
    expectations: list[Expectation],
    rate: float,
    args: argparse.Namespace,
) -> Statistics:
    rng = np.random.default_rng(1)
    statistics = Statistics(args.max_wait)

    async def check_request(index: int) -> None:
        response = await send_request(session, requests[index])
        statistics.add_response(requests[index], response, expectations[index])

    async with open_session(server.url) as session, asyncio.TaskGroup() as tasks:
        stalled_clients = tasks.create_task(run_stalled_clients(server.url))
        start_time = time.perf_counter()
        arrival_time = 0.0
        for report_time in np.linspace(0, args.seconds, 11)[1:]:
            while arrival_time < report_time:
                await asyncio.sleep(start_time + arrival_time - time.perf_counter())
                tasks.create_task(check_request(rng.integers(len(requests))))
                arrival_time += rng.exponential(1 / rate)
            megabytes = psutil.Process(server.pid).memory_info().rss / 2**20
            print(f"{report_time:4.0f} s  {megabytes:4.0f} MB  {dict(statistics.outcome_counts)}", flush=True)
        stalled_clients.cancel()
    return statistics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", default="trec-dl-2019", help="A path, or a name in the data directory.")
    parser.add_argument("--max-wait", type=float, default=3)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--load", type=float, default=2, help="The request rate, as a multiple of capacity.")
    args = parser.parse_args()

    requests = generate_requests(list(load_requests(args.data, 100).values()), 100)
    reranker = resift.Reranker(args.model, device="cpu")
    expectations = [compute_expectation(reranker, request) for request in requests]

    with start_server(
        "soak", [*RESIFT_SERVE_COMMAND, "--model", args.model, "--max-wait", args.max_wait]
    ) as server:
        # The faster of the server and the library, so that a transient slowdown does not reduce the load.
        server_seconds, _ = asyncio.run(run_closed_loop(server.url, requests, 2))
        capacity = len(requests) / min(server_seconds, sum(item.own_seconds for item in expectations))
        rate = args.load * capacity
        print(f"Capacity: {capacity:.1f} requests per second. Sending {rate:.1f}.", flush=True)
        with record_health_latencies(server.url) as health_latencies:
            statistics = asyncio.run(run_open_loop(server, requests, expectations, rate, args))
    statistics.print_summary()
    print("/health: p50 {:.0f} ms, p99 {:.0f} ms.".format(*1000 * np.percentile(health_latencies, [50, 99])))
    if set(statistics.outcome_counts) != {"correct", 429}:
        sys.exit("Failed: expected both correct scores and status 429, and no other outcome.")


if __name__ == "__main__":
    main()
