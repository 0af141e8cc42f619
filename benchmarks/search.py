"""The wall time of `resift search` on a directory of documents, and of opening a large HTML report."""

import argparse
import html
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from workload import load_collection

import resift
from resift.data.corpus import Corpus

SECTION_COUNT = 3
"""Per document. Each section is a SciFact abstract, of about 1,400 characters."""
TIMING_SCRIPT = """async () => {
    const start = performance.now();
    document.querySelector("#queries details").open = true;
    while (!document.querySelector(".rankings")) await new Promise((resolve) => setTimeout(resolve, 1));
    const [navigation] = performance.getEntriesByType("navigation");
    return [navigation.domContentLoadedEventEnd, performance.now() - start];
}"""


def write_documents(directory: Path, document_count: int) -> None:
    abstracts = [text for _, text in load_collection("scifact").corpus]
    rng = random.Random(0)
    for index in range(document_count):
        sections = [(" ".join(text.split()[:6]), text) for text in rng.sample(abstracts, SECTION_COUNT)]
        suffix, template, escape = (
            (".md", "## {}\n\n{}\n\n", str),
            (".html", "<h2>{}</h2>\n<p>{}</p>\n", html.escape),
            (".txt", "{}\n\n{}\n\n", str),
        )[index % 3]
        path = directory / f"part-{index // 100}" / f"document-{index}{suffix}"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(template.format(*map(escape, section)) for section in sections), "utf-8")


def time_search(directory: Path, query: str) -> float:
    start_time = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "resift", "search", directory, query], capture_output=True, check=True
    )
    return time.perf_counter() - start_time


def measure_search(temporary_directory: Path, document_count: int = 10_000, query_count: int = 10) -> None:
    queries = list(load_collection("scifact").queries.values())[:query_count]
    os.environ["RESIFT_CACHE"] = str(temporary_directory / "cache")
    directory = temporary_directory / "documents"
    directory.mkdir()
    write_documents(directory, document_count)
    # An installed package has its bytecode.
    os.environ |= {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(temporary_directory / "bytecode"),
    }
    time_search(directory / "part-0", queries[0])  # Fills the model's caches.
    time.sleep(2)  # A file that is newer than this is hashed again by the next search.
    print(f"First search of {document_count:,} documents: {time_search(directory, queries[0]):.1f} s")
    seconds = [time_search(directory, query) for query in queries]
    print(f"Repeated search: median {statistics.median(seconds):.2f} s, maximum {max(seconds):.2f} s")
    (directory / "part-0/document-0.md").write_text("A changed document.")
    print(f"After a change to one file: {time_search(directory, queries[0]):.1f} s")


def measure_report(temporary_directory: Path, query_count: int = 7000) -> None:
    """Two unrelated orders of 100 MS MARCO passages per query. No two queries share a passage id."""
    rng = random.Random(0)
    samples = [text for _, text in load_collection("msmarco-top20").corpus]
    ids = {f"q{index}": [f"p{index}-{rank}" for rank in range(100)] for index in range(query_count)}
    corpus = Corpus.from_texts("samples", {key: rng.choice(samples) for keys in ids.values() for key in keys})
    queries = {query_id: rng.choice(samples)[:40] for query_id in ids}
    qrels = {query_id: {keys[0]: 1} for query_id, keys in ids.items()}
    runs = [
        {query_id: {key: rng.random() for key in keys} for query_id, keys in ids.items()} for _ in range(2)
    ]
    path = temporary_directory / "report.html"
    start_time = time.perf_counter()
    resift.compare(resift.Collection("samples", corpus, queries, qrels), runs, "RR@10", report=path)
    seconds = time.perf_counter() - start_time
    print(f"Report of {query_count:,} queries: {seconds:.1f} s, {path.stat().st_size / 1e6:.0f} MB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(3):
            page = browser.new_page()
            page.goto(path.as_uri())
            load_ms, expansion_ms = page.evaluate(TIMING_SCRIPT)
            print(f"Page load: {load_ms / 1000:.2f} s. First query expanded: {expansion_ms / 1000:.2f} s")
            page.close()


def main() -> None:
    measurements = {"search": measure_search, "report": measure_report}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", nargs="?", choices=measurements, default="search")
    with tempfile.TemporaryDirectory() as temporary_directory:
        measurements[parser.parse_args().measurement](Path(temporary_directory))


if __name__ == "__main__":
    main()
