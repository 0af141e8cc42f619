"""Each peer setting's logit error and CPU time on a trained model of families.py. Results are cached."""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil
from contenders import LLAMA_PEERS, PEER_DEFAULTS, PEERS, Contender, WorkerError, WorkerSpec
from family_models import ensure_model, load_reference
from peer_checkpoint import ensure_peer_checkpoint, is_decoder
from workload import Request, compute_logit_errors

MAX_RELATIVE_ERROR = 0.1
FINALIST_SLOWDOWN = 1.3
"""It exceeds that of peer_search.py, because this survey uses one thread and a batch size of 1."""


class SurveyResult(NamedTuple):
    cpu_seconds: float
    """Per pair."""
    relative_error: float
    pair_count: int
    """The number of pairs on which the error was measured."""


def get_cpu_seconds(contender: Contender) -> float:
    worker = psutil.Process(contender.process.pid)
    return sum(sum(process.cpu_times()[:2]) for process in [worker, *worker.children()])


def measure_peer(contender: Contender, name: str, models_directory: Path) -> SurveyResult:
    """The first query is timed. More are scored while the error is near MAX_RELATIVE_ERROR."""
    requests, reference = load_reference(name, models_directory)
    contender.batch_size = 1  # Dynamic int8 then has a range per pair, and its smallest error.
    contender.score_request(Request("Warm-up query", ["Warm-up passage."]))
    start_seconds = get_cpu_seconds(contender)
    logits = {}
    for query, request in requests.items():
        logits[query] = contender.score_request(request).logits
        pair_count = sum(map(len, logits.values()))
        _, error = compute_logit_errors(logits, reference)
        if len(logits) == 1:
            cpu_seconds = (get_cpu_seconds(contender) - start_seconds) / pair_count
        if not 0.5 < error / MAX_RELATIVE_ERROR < 2:
            break
    return SurveyResult(cpu_seconds, error, pair_count)


def survey_peer(peer: str, name: str, models_directory: Path) -> SurveyResult | None:
    """None if the setting fails, or if the CPU does not support it."""
    if not (path := models_directory / f"{name}.survey/{peer}.json").exists():
        directory = ensure_peer_checkpoint(ensure_model(name, models_directory))
        result = None
        try:
            with closing(Contender(WorkerSpec(peer, str(directory), thread_count=1))) as contender:
                if contender.is_supported:
                    result = measure_peer(contender, name, models_directory)
        except WorkerError as error:
            print(error, file=sys.stderr)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    values = json.loads(path.read_text())
    return values and SurveyResult(*values)


def survey_peers(name: str, models_directory: Path) -> dict[str, SurveyResult | None]:
    peers = [peer for peer in PEERS if peer != PEER_DEFAULTS]
    if is_decoder(ensure_model(name, models_directory)):
        if not shutil.which("llama-server"):
            sys.exit(f"{name} is compared with llama.cpp. Add llama-server and llama-quantize to PATH.")
        peers += LLAMA_PEERS
    return {peer: survey_peer(peer, name, models_directory) for peer in peers}


def select_finalists(results: dict[str, SurveyResult | None]) -> list[str]:
    """The settings within MAX_RELATIVE_ERROR that may be the fastest, in ascending order of CPU time."""
    seconds = {
        peer: result.cpu_seconds
        for peer, result in results.items()
        if result and result.relative_error < MAX_RELATIVE_ERROR
    }
    max_seconds = FINALIST_SLOWDOWN * min(seconds.values())
    return [peer for peer in sorted(seconds, key=seconds.get) if seconds[peer] < max_seconds]
