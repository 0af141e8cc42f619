"""The driver's side of the scoring benchmarks: starting contenders, tuning them, and timing them in turns."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from peer_environments import PEER_VARIABLES, RESIFT_VARIABLES, SENTENCE_TRANSFORMERS, WORK_DIRECTORY
from workload import Request, load_requests

from resift.engines.hardware import get_usable_cpu_count
from resift.hashing import stable_hash
from resift.models.hub import open_checkpoint
from resift.models.options import DEFAULT_MODEL

RESIFT = "resift"
RESIFT_FP32 = "resift-fp32"
PEER_DEFAULTS = "st-defaults"
BACKEND_ARGUMENTS = {
    RESIFT: ("resift", "auto"),
    RESIFT_FP32: ("resift", "fp32"),
    PEER_DEFAULTS: ("torch", "fp32"),
    "st-torch-fp32": ("torch", "fp32"),
    "st-torch-bf16": ("torch", "bf16"),
    "st-openvino": ("openvino", "float"),
    "st-openvino-int8": ("openvino", "int8"),
    "st-openvino-int8-weights": ("openvino", "int8_weights"),
    "st-onnx": ("onnx", "float"),
    "st-onnx-int8-avx2": ("onnx", "avx2"),
    "st-onnx-int8-vnni": ("onnx", "avx512_vnni"),
    "llama-f32": ("llama", "f32"),
    "llama-f16": ("llama", "f16"),
    "llama-q8_0": ("llama", "q8_0"),
    "llama-q4_0": ("llama", "q4_0"),
}
PEERS = [name for name in BACKEND_ARGUMENTS if name.startswith("st-")]
"""The settings of sentence-transformers."""
LLAMA_PEERS = [name for name in BACKEND_ARGUMENTS if name.startswith("llama-")]
"""The settings of llama.cpp, for decoders."""
BATCH_SIZES = (1, 2, 4, 8, 16, 32)
DEFAULT_BATCH_SIZE = 32
COOLDOWN_SECONDS = 0.05
"""The pause before a timed call. A contender's threads spin briefly after their work."""


class WorkerError(SystemExit):
    """A worker exited before it responded. If uncaught, this ends the benchmark with its message."""


class Response(NamedTuple):
    seconds: float
    logits: np.ndarray


@dataclass(frozen=True)
class WorkerSpec:
    name: str
    model: str = DEFAULT_MODEL
    long: str = "truncate"
    thread_count: int = field(default_factory=get_usable_cpu_count)

    @property
    def is_peer(self) -> bool:
        return self.name in PEERS + LLAMA_PEERS

    @property
    def variables(self) -> dict[str, str]:
        return PEER_VARIABLES if self.name in PEERS else RESIFT_VARIABLES

    def build_command(self) -> list[str]:
        python = SENTENCE_TRANSFORMERS.get_python() if self.name in PEERS else sys.executable
        script = Path(__file__).with_name(
            "llama_worker.py" if self.name in LLAMA_PEERS else "scoring_worker.py"
        )
        arguments = (*prepare_model(self.model), *BACKEND_ARGUMENTS[self.name], self.long, self.thread_count)
        return list(map(str, (python, script, *arguments)))


class Contender:
    """A running worker process."""

    def __init__(self, spec: WorkerSpec, extra_variables: Mapping[str, str] | None = None) -> None:
        self.spec = spec
        self.batch_size = DEFAULT_BATCH_SIZE
        self.log_path = WORK_DIRECTORY / f"{spec.name}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                spec.build_command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=spec.variables | dict(extra_variables or {}),
            )
        self.is_supported = self._read_message()

    def score_request(self, request: Request, **options: int) -> Response:
        time.sleep(COOLDOWN_SECONDS)
        print(encode_request(request, self.batch_size, **options), file=self.process.stdin, flush=True)
        message = self._read_message()
        return Response(message["seconds"], np.array(message["logits"]))

    def tune_batch_size(self, requests: list[Request], batch_sizes: Iterable[int] = BATCH_SIZES) -> float:
        """Warm up, and select the fastest of the ascending `batch_sizes`. Return its total seconds.

        resift and sentence-transformers' defaults have no batch size to tune.
        """
        self.score_request(requests[0])
        is_tunable = self.spec.is_peer and self.spec.name != PEER_DEFAULTS
        max_passage_count = max(len(request.passages) for request in requests)
        seconds = {}
        for self.batch_size in batch_sizes if is_tunable else [DEFAULT_BATCH_SIZE]:
            best_seconds = min(seconds.values(), default=math.inf)
            seconds[self.batch_size] = sum(self.score_request(request).seconds for request in requests)
            # A larger batch is then the same batch, or has even more padding.
            if self.batch_size >= max_passage_count or seconds[self.batch_size] > 1.15 * best_seconds:
                break
        self.batch_size = min(seconds, key=seconds.get)
        return seconds[self.batch_size]

    def close(self) -> None:
        self.process.communicate()

    def _read_message(self) -> Any:
        if not (line := self.process.stdout.readline()):
            raise WorkerError(f"{self.spec.name} exited unexpectedly. See {self.log_path}.")
        return json.loads(line)


def encode_request(request: Request, batch_size: int, **options: int) -> str:
    return json.dumps({**request._asdict(), "batch_size": batch_size, **options})


@cache
def prepare_model(model: str) -> tuple[Path, Path]:
    """The model's directory, and that of the peers' exports, with the calibration text for static int8."""
    if (directory := Path(model).resolve()).is_dir():  # It may be a layout that only a peer supports.
        key = [(str(path), path.stat().st_mtime_ns) for path in sorted(directory.glob("*.*"))]
    else:
        checkpoint = open_checkpoint(model, None)
        directory, key = checkpoint.directory, checkpoint.fingerprint
    export_directory = WORK_DIRECTORY / stable_hash(key)
    if not (calibration_path := export_directory / "calibration/train.jsonl").exists():
        requests = list(load_requests("trec-dl-2019", 1).values())[:32]
        lines = (json.dumps({"text": f"{query} {passages[0]}"}) for query, passages in requests)
        calibration_path.parent.mkdir(parents=True, exist_ok=True)
        calibration_path.write_text("\n".join(lines))
    return directory, export_directory


def run_interleaved[K, T, R](
    functions: Mapping[str, Callable[[T], R]], inputs: Mapping[K, T]
) -> dict[str, dict[K, R]]:
    """Call every function on each input, rotating their order. Return each function's result per input."""
    results = {name: {} for name in functions}
    for rotation, (key, value) in enumerate(inputs.items()):
        for name in np.roll(list(functions), rotation):
            results[name][key] = functions[name](value)
    return results


def print_row(*cells: object) -> None:
    """A row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")
