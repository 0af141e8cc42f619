"""Time `resift eval` against the ir_measures command on a generated run the size of MS MARCO dev.

python benchmarks/evaluation.py [--queries 7000] [--hits 1000] [--rounds 3]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEASURES = ["nDCG@10", "RR@10", "AP", "R@100"]


def generate_files(directory: Path, query_count: int, hit_count: int) -> tuple[Path, Path]:
    """Each query has three judged hits, mostly near the top, and one relevant passage that was missed."""
    rng = random.Random(0)
    qrels = directory / "qrels.txt"
    run = directory / "run.trec"
    with qrels.open("w") as judgments, run.open("w") as results:
        for query in rng.sample(range(1_200_000), query_count):
            missed_id, *hit_ids = rng.sample(range(8_800_000), hit_count + 1)
            scores = sorted(rng.sample(range(5_000_000, 30_000_000, 10), hit_count), reverse=True)
            results.writelines(
                f"{query} Q0 {passage} {rank} {score / 1e6:.6f} generated\n"
                for rank, (passage, score) in enumerate(zip(hit_ids, scores, strict=True), 1)
            )
            judged = {missed_id, *(hit_ids[int(hit_count ** rng.random()) - 1] for _ in range(3))}
            judgments.writelines(f"{query} 0 {passage} {rng.randint(1, 3)}\n" for passage in judged)
    return qrels, run


def time_module(*arguments: object) -> tuple[float, float, str]:
    """Seconds from process start to exit, peak memory in MB, and the output."""
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return (
        time.perf_counter() - start_time,
        usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
        output,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=7000)
    parser.add_argument("--hits", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        qrels, run = generate_files(Path(directory), args.queries, args.hits)
        commands = {
            "resift": ["resift", "eval", qrels, run, "--json", *(f"--measure={name}" for name in MEASURES)],
            "ir_measures": ["ir_measures", qrels, run, *MEASURES, "--places=-1"],
        }
        rounds = [
            {tool: time_module(*command) for tool, command in commands.items()} for _ in range(args.rounds)
        ]

    resift_means = json.loads(rounds[0]["resift"][2])["means"][str(run)]
    peer_means = dict(line.split() for line in rounds[0]["ir_measures"][2].splitlines())
    seconds = {tool: statistics.median(timings[tool][0] for timings in rounds) for tool in commands}
    for tool in commands:
        print(f"{tool:12} {seconds[tool]:6.2f} s {max(timings[tool][1] for timings in rounds):6.0f} MB")
    print(f"speedup {seconds['ir_measures'] / seconds['resift']:.2f}x")
    max_difference = max(abs(resift_means[name] - float(peer_means[name])) for name in MEASURES)
    print(f"largest difference in a mean: {max_difference:.1e}")


if __name__ == "__main__":
    main()
