"""The prompt in a checkpoint's chat template, as sentence-transformers applies it."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from resift.errors import ResiftError
from resift.hashing import stable_hash
from resift.inputs.prompts import Layout, Prompt, Slot
from resift.models.checkpoint import CheckpointConfig

MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 2**29
_TIMEOUT_SECONDS = 120
"""Far above `MAX_CPU_SECONDS`, so that a loaded machine does not reject a valid template."""
_STRUCTURED_PATTERNS = ("content[0]", ".type", "'type'", '"type"', "message.content[")
"""sentence-transformers passes content as a list of parts if the template contains one of these."""


def read_template_source(checkpoint: CheckpointConfig) -> str | None:
    """The template that transformers would select. Files take precedence over tokenizer_config.json."""
    stored = checkpoint.read_json("tokenizer_config.json").get("chat_template")
    stored = stored or checkpoint.read_json("chat_template.json").get("chat_template")
    if isinstance(stored, list):
        stored = {entry["name"]: entry["template"] for entry in stored}
    files = {file.stem: file for file in checkpoint.directory.glob("additional_chat_templates/*.jinja")}
    if (default_file := checkpoint.directory / "chat_template.jinja").is_file():
        files["default"] = default_file
    templates = {name: file.read_text("utf-8", "replace") for name, file in files.items()}
    templates = templates or (stored if isinstance(stored, dict) else {"default": stored})
    # The keyword is either a template's name or its source.
    selected = get_template_kwargs(checkpoint).get("chat_template")
    return templates.get(selected or "default", selected)


def get_template_kwargs(checkpoint: CheckpointConfig) -> dict[str, Any]:
    """The keyword arguments with which sentence-transformers calls `apply_chat_template`."""
    groups = checkpoint.read_json("sentence_bert_config.json").get("processing_kwargs") or {}
    return groups.get("chat_template") or {}


def load_template_prompt(checkpoint: CheckpointConfig) -> Prompt:
    if not (source := read_template_source(checkpoint)):
        raise ResiftError(
            f"{checkpoint.name} reads pairs through a chat template, but has no chat_template.jinja. "
            "Save or download the whole model again."
        )
    modalities = checkpoint.read_json("sentence_bert_config.json").get("modality_config") or {}
    inferred_format = "structured" if any(pattern in source for pattern in _STRUCTURED_PATTERNS) else "flat"
    message_format = (modalities.get("message") or {}).get("format", "auto").replace("auto", inferred_format)
    request = {
        "source": source,
        "variables": _read_special_tokens(checkpoint) | get_template_kwargs(checkpoint),
        "is_structured": message_format == "structured",
        "default_instruction": checkpoint.prompt,
    }
    result = _run_analysis(json.dumps(request))
    if error := result.get("error"):
        raise ResiftError(
            f"The chat template of {checkpoint.name} {error}. resift needs fixed text around the 'query' and "
            "'document' messages. Correct the template, or name a built-in prompt with prompt= or --prompt."
        )
    instruction_layout = result.get("instruction_layout")
    return Prompt(
        f"chat template {stable_hash(result)[:16]}",
        _parse_layout(result["layout"]),
        instruction_layout and _parse_layout(instruction_layout),
    )


def _read_special_tokens(checkpoint: CheckpointConfig) -> dict[str, str]:
    """`bos_token` and the like."""
    config = checkpoint.read_json("tokenizer_config.json")
    settings = checkpoint.read_json("special_tokens_map.json") | config
    if isinstance(extra_tokens := config.get("extra_special_tokens"), dict):
        settings |= extra_tokens
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


@functools.lru_cache(maxsize=16)
def _run_analysis(request: str) -> dict[str, Any]:
    script = Path(__file__).with_name("template_analysis.py")
    try:
        process = subprocess.run(
            [sys.executable, "-P", script, str(MAX_CPU_SECONDS), str(MAX_MEMORY_BYTES)],
            input=request.encode(),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"exceeds the timeout of {_TIMEOUT_SECONDS} s"}
    if process.returncode < 0:
        return {"error": f"exceeds the limit of {MAX_CPU_SECONDS} s of CPU time"}
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ResiftError(f"{sys.executable} could not run {script} to read a chat template: {cause}")
    result: dict[str, Any] = json.loads(process.stdout)
    return result


def _parse_layout(parts: list[Any]) -> Layout:
    return tuple(part if isinstance(part, str) else Slot(*part) for part in parts)
