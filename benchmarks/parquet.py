"""Time and peak memory of reading a large Parquet table, beside the same rows as CSV.

Each job is a process of its own. Every row has a distinct passage of 60 words, and every query 100 rows.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = {
    "load": "import resift, sys; assert resift.load(sys.argv[1]).qrels",
    "load, read passages": "import resift, sys; assert sum(1 for _ in resift.load(sys.argv[1]).corpus)",
    "read as a corpus": (
        "import sys; from pathlib import Path; from resift.data.corpus import Corpus;"
        "from resift.data.options import TableOptions;"
        "assert Corpus.from_tables([Path(sys.argv[1])], TableOptions()).find_texts({'d7'})"
    ),
}
WORDS_PER_PASSAGE = 60
ROWS_PER_QUERY = 100


def write_tables(directory: Path, row_count: int) -> None:
    """The Parquet file has pyarrow's default settings, under which a million rows are one row group."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
    import pyarrow.parquet as pq

    generator = np.random.default_rng(0)
    vocabulary = pa.array([f"word{index}" for index in range(1000)])
    words = vocabulary.take(generator.integers(0, len(vocabulary), row_count * WORDS_PER_PASSAGE))
    indices = np.arange(row_count)
    offsets = np.arange(row_count + 1) * WORDS_PER_PASSAGE
    table = pa.table(
        {
            "query_id": indices // ROWS_PER_QUERY,
            "query": [f"query {index // ROWS_PER_QUERY}" for index in range(row_count)],
            "passage_id": [f"d{index}" for index in range(row_count)],
            "passage": pc.binary_join(pa.ListArray.from_arrays(offsets, words), " "),
            "score": generator.random(row_count),
            "label": generator.integers(0, 4, row_count),
        }
    )
    pq.write_table(table, directory / "pairs.parquet")
    pyarrow.csv.write_csv(table, directory / "pairs.csv")


def measure_job(code: str, path: Path) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, path])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The job failed with the wait status {status}: {code}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{time.perf_counter() - start:.1f} | {cpu_seconds:.1f} | {megabytes:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--formats", nargs="+", choices=["parquet", "csv"], default=["parquet", "csv"])
    parser.add_argument("--write", type=Path, help="Only write the tables to this directory.")
    arguments = parser.parse_args()
    if arguments.write:
        write_tables(arguments.write, arguments.rows[0])
        return
    print("| Rows | Format | Job | Seconds | CPU seconds | Peak memory, MB |\n|---|---|---|---|---|---|")
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as directory:
            # A child's peak memory starts at its parent's, so this process must stay small.
            subprocess.run(
                [sys.executable, __file__, "--rows", str(row_count), "--write", directory], check=True
            )
            for name in arguments.formats:
                for job, code in JOBS.items():
                    figures = measure_job(code, Path(directory, f"pairs.{name}"))
                    print(f"| {row_count:,} | {name} | {job} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
