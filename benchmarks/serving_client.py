"""Starting a server on loopback, and sending it requests."""

import asyncio
import json
import math
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple
from urllib.request import urlopen

import aiohttp
from peer_environments import PEER_VARIABLES, RESIFT_VARIABLES, WORK_DIRECTORY
from workload import Request

RESIFT_SERVE_COMMAND = [sys.executable, "-m", "resift", "serve", "--device", "cpu"]
POLL_INTERVAL_SECONDS = 0.2


class Server(NamedTuple):
    url: str
    pid: int


class HttpResponse(NamedTuple):
    status: int
    seconds: float
    scores: list[float]
    """In the order of the passages."""


@contextmanager
def start_server(name: str, command: list) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    log_path = WORK_DIRECTORY / f"serving-{name}.log"
    variables = RESIFT_VARIABLES if command[0] == sys.executable else PEER_VARIABLES
    variables = variables | {"RESIFT_API_KEY": "", "INFINITY_HOME": str(WORK_DIRECTORY / "infinity-cache")}
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log_path.open("w") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            while not is_healthy(url):
                if process.poll() is not None:
                    sys.exit(f"{name} failed to start. See {log_path}.")
                time.sleep(POLL_INTERVAL_SECONDS)
            yield Server(url, process.pid)
        finally:
            process.kill()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False


def open_session(url: str) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(900))


async def send_request(session: aiohttp.ClientSession, request: Request) -> HttpResponse:
    start_time = time.perf_counter()
    async with session.post(
        "/rerank", json={"query": request.query, "documents": request.passages}
    ) as response:
        body = await response.read()
    seconds = time.perf_counter() - start_time
    results = json.loads(body)["results"] if response.ok else []
    scores = [result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])]
    return HttpResponse(response.status, seconds, scores)


async def run_closed_loop(
    url: str, requests: list[Request], client_count: int
) -> tuple[float, list[HttpResponse]]:
    """Each client sends a request when its previous one completes. Return the total seconds and responses."""
    pending = enumerate(requests)
    responses = {}

    async def run_client(session: aiohttp.ClientSession) -> None:
        for index, request in pending:
            responses[index] = await send_request(session, request)
            if responses[index].status != 200:
                raise RuntimeError(f"{url} returned status {responses[index].status}, expected 200.")

    async with open_session(url) as session:
        start_time = time.perf_counter()
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
        return time.perf_counter() - start_time, [responses[index] for index in range(len(requests))]


@contextmanager
def record_health_latencies(url: str) -> Iterator[list[float]]:
    """The seconds that /health takes, polled from another thread. A failed request counts as infinite."""
    latencies = []
    stop_event = threading.Event()

    def poll_health() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            start_time = time.perf_counter()
            latencies.append(time.perf_counter() - start_time if is_healthy(url) else math.inf)

    with ThreadPoolExecutor(1) as executor:
        executor.submit(poll_health)
        try:
            yield latencies
        finally:
            stop_event.set()
