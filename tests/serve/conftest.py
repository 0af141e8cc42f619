import os
import re
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import pytest
from tiny import save_tiny_model

from resift import Reranker


class Server(NamedTuple):
    url: str
    process: subprocess.Popen
    http: httpx.Client


@pytest.fixture(scope="session")
def start_server(tiny_model):
    """A context manager that runs `resift serve` on a free loopback port."""

    @contextmanager
    def run_server(*flags, key="", model=tiny_model):
        arguments = ["serve", "--port", 0, "--model", model, "--precision", "fp32", "--threads", 1, *flags]
        with subprocess.Popen(
            [sys.executable, "-m", "resift", *map(str, arguments)],
            env={**os.environ, "RESIFT_API_KEY": key},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                output = ""
                while not (match := re.search(r"Serving at (\S+),", output)):
                    output += (line := process.stdout.readline())
                    assert line, output
                assert "Warning" not in output, output
                with httpx.Client(base_url=match[1], timeout=120, trust_env=False) as http:
                    yield Server(match[1], process, http)
            finally:
                process.kill()

    return run_server


@pytest.fixture(scope="session")
def server(start_server):
    with start_server() as server:
        yield server


@pytest.fixture(scope="session")
def restricted_server(start_server):
    """A server with the API key `sesame` and low limits."""
    with start_server("--max-body-mb", 1, "--max-documents", 5, "--max-tokens", 1000, key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def second_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("second-model"), "bert", num_hidden_layers=1)


@pytest.fixture(scope="session")
def two_model_server(start_server, second_model):
    """It serves `tiny_model` as `first`, and `second_model` as `<b>second</b>`, with a threshold of 1e-9."""
    names = ["--served-model-name", "first", "--served-model-name", "<b>second</b>"]
    with start_server("--model", second_model, *names, "--min-score", 1e-9) as server:
        yield server


@pytest.fixture(scope="session")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32")


@pytest.fixture(scope="session")
def compute_expected(reranker):
    """The library's (index, score) for each passage, best first."""

    def compute_ranking(query, passages):
        return [(hit.index, pytest.approx(hit.score, abs=1e-5)) for hit in reranker.rerank(query, passages)]

    return compute_ranking
