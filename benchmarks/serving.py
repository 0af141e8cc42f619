"""`resift serve` beside the library itself and beside other servers: throughput and latency.

The contenders take turns on the same requests. --survey instead times every setting of every peer briefly.
"""

import argparse
import asyncio
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice, product

import numpy as np
from contenders import COOLDOWN_SECONDS, RESIFT, print_header, print_row, run_interleaved
from serving_client import (
    RESIFT_SERVE_COMMAND,
    HttpResponse,
    open_session,
    record_health_latencies,
    run_closed_loop,
    send_request,
    start_server,
)
from serving_peers import FASTEST_ACCURATE_PEER_SERVER, FASTEST_PEER_SERVER, build_peer_commands
from workload import Request, compute_top10_overlap, load_requests

import resift
from resift.models.options import DEFAULT_MODEL

DEPTH = 100
# (passages per request, clients): (rounds, requests per round)
LOAD_SCHEDULE = {
    (10, 1): (4, 10),
    (10, 8): (2, 32),
    (10, 64): (1, 128),
    (100, 1): (8, 1),
    (100, 8): (2, 8),
    (100, 64): (1, 64),
}

type Timing = tuple[float, list[HttpResponse]]


def time_library(reranker: resift.Reranker, client_count: int, requests: list[Request]) -> Timing:
    """For one client, a `rerank` call per query. For more, one `rerank_many` call, which is fastest."""
    time.sleep(2 * COOLDOWN_SECONDS)
    start_time = time.perf_counter()
    list(
        reranker.rerank_many(requests) if client_count > 1 else (reranker.rerank(*item) for item in requests)
    )
    return time.perf_counter() - start_time, []


def time_server(url: str, client_count: int, requests: list[Request]) -> Timing:
    time.sleep(2 * COOLDOWN_SECONDS)
    return asyncio.run(run_closed_loop(url, requests, client_count))


def compare_servers(
    reranker: resift.Reranker,
    urls: dict[str, str],
    requests: list[Request],
    passage_count: int,
    client_count: int,
) -> None:
    round_count, request_count = LOAD_SCHEDULE[passage_count, client_count]
    # A query recurs with other passages, because `rerank_many` scores a repeated pair only once.
    source = cycle(
        Request(query, passages[start : start + passage_count])
        for start in range(0, DEPTH, passage_count)
        for query, passages in requests
    )
    functions = {name: partial(time_server, url, client_count) for name, url in urls.items()}
    functions["library"] = partial(time_library, reranker, client_count)
    results = run_interleaved(
        functions, {index: list(islice(source, request_count)) for index in range(round_count)}
    )
    seconds = {name: sum(timing[0] for timing in results[name].values()) for name in results}
    for name, timings in results.items():
        latencies = [response.seconds for _, responses in timings.values() for response in responses]
        print_row(
            passage_count,
            client_count,
            name,
            f"{passage_count * round_count * request_count / seconds[name]:.1f}",
            f"{seconds[name] / seconds[RESIFT]:.2f}x",
            *(f"{np.percentile(latencies, percentile):.3f}" if latencies else "" for percentile in (50, 99)),
        )


async def measure_latency_during_large_request(url: str, requests: list[Request]) -> None:
    all_passages = [passage for request in requests for passage in request.passages]
    latencies = []
    async with open_session(url) as session:
        with record_health_latencies(url) as health_latencies:
            large_task = asyncio.create_task(
                send_request(session, Request(requests[0].query, all_passages[:1000]))
            )
            for query, passages in cycle(requests):
                await asyncio.sleep(0.3)
                latencies.append((await send_request(session, Request(query, passages[:10]))).seconds)
                if large_task.done():
                    break
    print(f"While 1,000 passages took {large_task.result().seconds:.1f} s:")
    for name, samples in (("10 passages", latencies), ("/health", health_latencies)):
        print(f"  {name}: p50 {np.median(samples):.3f} s, maximum {max(samples):.3f} s")


def survey_servers(commands: dict[str, list], model: str, requests: list[Request]) -> None:
    sample = [Request(query, passages[:50]) for query, passages in requests[:4]]
    reranker = resift.Reranker(model, device="cpu", precision="fp32")
    reference = {query: reranker.logits((query, text) for text in passages) for query, passages in sample}
    print_header("Setting", "Pairs/s", "fp32's top 10 kept")
    for name, command in commands.items():
        with start_server(name, command) as server:
            time_server(server.url, 1, [Request(requests[-1].query, requests[-1].passages[:20])])
            seconds, responses = time_server(server.url, len(sample), sample)
        scores = {query: np.array(item.scores) for query, item in zip(reference, responses, strict=True)}
        print_row(
            name, f"{50 * len(sample) / seconds:.1f}", f"{compute_top10_overlap(scores, reference):.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", default="trec-dl-2019", help="A path, or a name in the data directory.")
    parser.add_argument("--peers", nargs="*", help="Names of settings. Default: the two fastest.")
    parser.add_argument("--survey", action="store_true")
    parser.add_argument("--passages", type=int, nargs="*", choices=[10, 100], default=[10, 100])
    parser.add_argument("--clients", type=int, nargs="+", choices=[1, 8, 64], default=[1, 8, 64])
    args = parser.parse_args()

    requests = [
        request for request in load_requests(args.data, DEPTH).values() if len(request.passages) == DEPTH
    ]
    # 64 clients with 100 passages each may exceed the default --max-wait. The peers reject no request.
    commands = {RESIFT: [*RESIFT_SERVE_COMMAND, "--model", args.model, "--max-wait", 600]}
    if args.peers != []:
        peer_commands = build_peer_commands(args.model)
        default_peers = peer_commands if args.survey else [FASTEST_PEER_SERVER, FASTEST_ACCURATE_PEER_SERVER]
        commands |= {name: peer_commands[name] for name in args.peers or default_peers}
    if args.survey:
        survey_servers(commands, args.model, requests)
        return

    reranker = resift.Reranker(args.model, device="cpu")
    with ExitStack() as stack:
        urls = {name: stack.enter_context(start_server(name, commands[name])).url for name in commands}
        time_library(reranker, 1, requests[-2:])
        for url in urls.values():
            time_server(url, 1, requests[-2:])
        print_header("Passages", "Clients", "Contender", "Pairs/s", "resift's speedup", "p50, s", "p99, s")
        for passage_count, client_count in product(args.passages, args.clients):
            compare_servers(reranker, urls, requests, passage_count, client_count)
        asyncio.run(measure_latency_during_large_request(urls[RESIFT], requests))


if __name__ == "__main__":
    main()
