"""The commands that start the peer servers, in each setting that the survey tries."""

import shutil
import subprocess
from itertools import product
from pathlib import Path

from contenders import prepare_model
from peer_environments import INFINITY, PEER_VARIABLES

from resift.engines.hardware import get_usable_cpu_count

FASTEST_PEER_SERVER = "infinity-onnx-plain-2"
FASTEST_ACCURATE_PEER_SERVER = "infinity-torch-int8-8"
"""infinity's ONNX engine omits the token type ids, so its scores are wrong for the default model."""


def build_peer_commands(model: str) -> dict[str, list]:
    """A command per setting. llama.cpp is included if `llama-server` is on PATH."""
    model_directory, export_directory = prepare_model(model)
    export_directory /= "serving"
    if not (export_directory / "f32.gguf").exists():
        command = [INFINITY.get_python(), Path(__file__).with_name("serving_export.py")]
        subprocess.run([*command, model_directory, export_directory], check=True, env=PEER_VARIABLES)
    commands = _build_infinity_commands(model_directory, export_directory)
    return commands | (_build_llama_commands(export_directory) if shutil.which("llama-server") else {})


def _build_infinity_commands(model_directory: Path, export_directory: Path) -> dict[str, list]:
    infinity = [INFINITY.get_python().with_name("infinity_emb"), "v2", "--device", "cpu"]
    infinity += ["--log-level", "warning", "--no-model-warmup", "--no-bettertransformer"]
    commands = {}
    for dtype, batch_size in product(("float32", "int8"), (4, 8)):
        commands[f"infinity-torch-{dtype}-{batch_size}"] = [
            *(*infinity, "--model-id", model_directory),
            *("--engine", "torch", "--dtype", dtype, "--batch-size", batch_size),
        ]
    for graph, batch_size in product(("plain", "fused"), (2, 4, 8)):
        # infinity finds a local ONNX file only in its working directory.
        commands[f"infinity-onnx-{graph}-{batch_size}"] = [
            *(
                "env",
                "-C",
                export_directory / graph,
                *infinity,
                "--model-id",
                ".",
                "--served-model-name",
                graph,
            ),
            *("--engine", "optimum", "--onnx-disable-optimize", "--batch-size", batch_size),
        ]
    return commands


def quantize_gguf(source: Path, weight_type: str) -> Path:
    """The file with `weight_type` weights beside `source`. It is written unless it exists."""
    if not (path := source.with_stem(weight_type)).exists():
        subprocess.run(["llama-quantize", source, path, weight_type], check=True)
    return path


def _build_llama_commands(export_directory: Path) -> dict[str, list]:
    commands = {}
    for weight_type, slot_count in product(("f32", "q8_0", "q4_0"), (1, 4)):
        path = quantize_gguf(export_directory / "f32.gguf", weight_type)
        commands[f"llama-{weight_type}-{slot_count}"] = [
            *("llama-server", "--reranking", "--model", path, "--cache-ram", 0),
            *("--threads", get_usable_cpu_count(), "--parallel", slot_count, "--ctx-size", 512 * slot_count),
        ]
    return commands
