"""The peers' virtual environments. Their ONNX and OpenVINO extras need Python 3.11 and transformers 4."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from resift.cache import get_cache_directory

WORK_DIRECTORY = get_cache_directory("benchmarks")
"""Holds the environments, the exported models and the logs."""
RESIFT_VARIABLES = {
    **os.environ,
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "DO_NOT_TRACK": "1",
}
PEER_VARIABLES = {name: value for name, value in RESIFT_VARIABLES.items() if name != "PYTHONPATH"}


@dataclass(frozen=True)
class PeerEnvironment:
    name: str
    variable: str
    """The environment variable that may name an interpreter with the requirements installed."""
    requirements: tuple[str, ...]

    def get_python(self) -> Path:
        """The interpreter that `variable` names, or else one that is installed on first use."""
        if python := os.environ.get(self.variable):
            return Path(python)
        directory = WORK_DIRECTORY / self.name
        if not (directory / "installed").exists():
            self._install(directory)
        return directory / "bin/python"

    def _install(self, directory: Path) -> None:
        # pip's resolver backtracks indefinitely on these requirements.
        if not shutil.which("uv"):
            sys.exit(f"Install uv, or set {self.variable} to a Python with {', '.join(self.requirements)}.")
        subprocess.run(["uv", "venv", "--clear", "--python", "3.11", directory], check=True)
        subprocess.run(["uv", "pip", "install", "--python", directory, *self.requirements], check=True)
        (directory / "installed").touch()


SENTENCE_TRANSFORMERS = PeerEnvironment(
    "sentence-transformers",
    "RESIFT_PEER_PYTHON",
    (
        "sentence-transformers[onnx,openvino]>=5.7",
        "torch>=2.13",
        "onnxruntime>=1.32",
        "openvino>=2026.5",
        "datasets>=5",
        "gguf",
    ),
)
INFINITY = PeerEnvironment(
    "infinity",
    "RESIFT_INFINITY_PYTHON",
    # Its own `optimum` extra pins optimum 1, which does not import with torch 2.13.
    ("infinity-emb[server,torch]>=0.0.80", "optimum-onnx[onnxruntime]>=0.1", "torch>=2.13", "gguf"),
)
