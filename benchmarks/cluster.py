"""`resift run --cluster` on one and on two single-core workers, and the driver's overhead. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from contenders import run_interleaved
from distributed import Client
from workload import load_collection

from resift.models.options import DEFAULT_MODEL

DEPTH = 128
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
SHORT_INPUT_FLAGS = ["--max-length", "16", "--long", "truncate"]
"""With these, the driver does the same work, and the workers far less."""


class Cluster(NamedTuple):
    address: str
    scheduler: psutil.Process

    def get_scheduler_cpu_seconds(self) -> float:
        times = self.scheduler.cpu_times()
        return times.user + times.system


class Usage(NamedTuple):
    wall_seconds: float
    driver_cpu_seconds: float
    scheduler_cpu_seconds: float
    driver_megabytes: float


def start_cluster(stack: ExitStack, directory: Path, worker_count: int) -> Cluster:
    def start_process(*command: object) -> psutil.Process:
        process = psutil.Popen(
            [*map(str, command), *LOOPBACK_FLAGS], cwd=directory, stderr=subprocess.DEVNULL
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    dask_command = [sys.executable, "-m", "dask"]
    scheduler_file = directory / f"scheduler-{worker_count}.json"
    scheduler = start_process(*dask_command, "scheduler", "--port", 0, "--scheduler-file", scheduler_file)
    with Client(scheduler_file=str(scheduler_file)) as client:
        for core in sorted(os.sched_getaffinity(0))[:worker_count]:
            flags = "--nthreads", 1, "--no-nanny", "--memory-limit", 0
            start_process("taskset", "-c", core, *dask_command, "worker", client.scheduler.address, *flags)
        client.wait_for_workers(worker_count, timeout=60)
        return Cluster(client.scheduler.address, scheduler)


def save_collection(directory: Path, query_count: int) -> Path:
    """Real queries and passages, repeated as needed. No two candidates have the same id."""
    source = load_collection("trec-dl-2019")
    queries = cycle(source.queries.values())
    texts = cycle(text for _, text in source.corpus)
    pairs = list(product(range(query_count), range(DEPTH)))
    files = {
        "queries.jsonl": (
            json.dumps({"_id": f"q{query}", "text": next(queries)}) for query in range(query_count)
        ),
        "corpus.jsonl": (
            json.dumps({"_id": f"p{query}-{rank}", "text": next(texts)}) for query, rank in pairs
        ),
        "first.trec": (
            f"q{query} Q0 p{query}-{rank} {rank + 1} {DEPTH - rank} first" for query, rank in pairs
        ),
    }
    directory.mkdir()
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines))
    return directory


def measure_run(cluster: Cluster, data: Path, flags: list[str]) -> Usage:
    """The whole command, from the start of its process."""
    command = [sys.executable, "-m", "resift", "run", data, "-o", data.with_suffix(".trec"), *flags]
    command += ["--candidates", data / "first.trec", "--depth", str(DEPTH), "--cluster", cluster.address]
    start_time = time.perf_counter()
    initial_scheduler_seconds = cluster.get_scheduler_cpu_seconds()
    peak_kilobytes = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        # A child's ru_maxrss starts at its parent's, so the peak is read from /proc.
        while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
            if peak_text := Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]:
                peak_kilobytes = int(peak_text.split()[0])
            time.sleep(0.05)
        _, status, usage = wait_result
        if status:
            sys.exit(process.stderr.read())
    return Usage(
        time.perf_counter() - start_time,
        usage.ru_utime + usage.ru_stime,
        cluster.get_scheduler_cpu_seconds() - initial_scheduler_seconds,
        peak_kilobytes / 1024,
    )


def print_scaling(results: dict[str, dict[int, Usage]], pair_count: int) -> None:
    medians = {name: Usage(*map(median, zip(*results[name].values(), strict=True))) for name in results}
    for name, (seconds, driver_seconds, scheduler_seconds, _) in medians.items():
        print(
            f"{name}: {pair_count:,} pairs in {seconds:.1f} s, {pair_count / seconds:.1f} pairs/s. "
            f"CPU time over wall time: driver {driver_seconds / seconds:.1%}, "
            f"scheduler {scheduler_seconds / seconds:.1%}"
        )
    one_worker, two_workers = medians.values()
    print(f"Speedup with two workers: {one_worker.wall_seconds / two_workers.wall_seconds:.2f}x", flush=True)


def print_driver_overhead(small: Usage, large: Usage, pair_count: int) -> None:
    """`small` is for `pair_count` pairs, and `large` for ten times as many."""
    for count, (_, cpu_seconds, _, megabytes) in ((pair_count, small), (10 * pair_count, large)):
        print(f"Driver at {count:,} pairs: {cpu_seconds:.2f} s of CPU, {megabytes:.0f} MB")
    seconds_per_pair = (large.driver_cpu_seconds - small.driver_cpu_seconds) / (9 * pair_count)
    bytes_per_pair = (large.driver_megabytes - small.driver_megabytes) * 2**20 / (9 * pair_count)
    print(f"Per additional pair: {seconds_per_pair * 1e6:.0f} µs, {bytes_per_pair:.0f} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--queries", type=int, default=20, help=f"Each has {DEPTH} candidates.")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    flags = ["--model", args.model]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        warmup_data = save_collection(directory / "warmup", 2)
        small_data = save_collection(directory / "small", args.queries)
        large_data = save_collection(directory / "large", 10 * args.queries)
        clusters = {
            "One worker": start_cluster(stack, directory, 1),
            "Two workers": start_cluster(stack, directory, 2),
        }
        for cluster in clusters.values():
            measure_run(cluster, warmup_data, flags)  # Fills the workers' precision cache.
        functions = {name: partial(measure_run, cluster, flags=flags) for name, cluster in clusters.items()}
        print_scaling(
            run_interleaved(functions, dict.fromkeys(range(args.rounds), small_data)), args.queries * DEPTH
        )
        small, large = (
            measure_run(clusters["Two workers"], data, flags + SHORT_INPUT_FLAGS)
            for data in (small_data, large_data)
        )
        print_driver_overhead(small, large, args.queries * DEPTH)


if __name__ == "__main__":
    main()
