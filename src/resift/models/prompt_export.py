"""Writing the files from which sentence-transformers reads a model's prompt."""

import json
from pathlib import Path
from typing import Any

from resift.inputs.prompts import BOUNDARY, Layout, Prompt
from resift.models.builtin_prompts import BUILTIN_PROMPTS
from resift.models.checkpoint import CheckpointConfig
from resift.models.heads import ScoreTokens

_MESSAGE_INDICES = {"instruction": 0, "query": -2, "passage": -1}
_TRANSFORMER_MODULE = "sentence_transformers.base.modules.transformer.Transformer"
_LOGIT_SCORE_MODULE = "sentence_transformers.cross_encoder.modules.logit_score.LogitScore"
_LOGIT_SCORE_DIRECTORY = "1_LogitScore"


def export_prompt(
    directory: Path, prompt: Prompt, instruction: str | None, score_tokens: ScoreTokens | None
) -> None:
    """Complete a saved model. `instruction` becomes its default. `score_tokens` are a language model's."""
    checkpoint = CheckpointConfig(directory, str(directory))
    if not checkpoint.modules or (score_tokens and len(checkpoint.modules) < 2):
        _write_modules(directory, score_tokens)
    settings = checkpoint.read_json("sentence_bert_config.json")
    if not settings.get("modality_config"):
        settings |= {
            "transformer_task": "text-generation" if score_tokens else "sequence-classification",
            "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
            "module_output_name": "causal_logits" if score_tokens else "scores",
        }
    modalities = settings["modality_config"]
    modalities.setdefault("message", dict(next(iter(modalities.values()))))
    if prompt.name in BUILTIN_PROMPTS:
        modalities["message"]["format"] = "flat"
        (settings.get("processing_kwargs") or {}).pop("chat_template", None)
        (directory / "chat_template.jinja").write_text(_format_template(prompt), encoding="utf-8")
    _write_json(directory / "sentence_bert_config.json", settings)

    settings = checkpoint.read_json("config_sentence_transformers.json") | {"model_type": "CrossEncoder"}
    if instruction:
        settings |= {"prompts": {"instruction": instruction}, "default_prompt_name": "instruction"}
    elif prompt.name in BUILTIN_PROMPTS:
        settings["default_prompt_name"] = None
    _write_json(directory / "config_sentence_transformers.json", settings)


def _write_modules(directory: Path, score_tokens: ScoreTokens | None) -> None:
    modules = [{"idx": 0, "name": "0", "path": "", "type": _TRANSFORMER_MODULE}]
    if score_tokens:
        modules.append({"idx": 1, "name": "1", "path": _LOGIT_SCORE_DIRECTORY, "type": _LOGIT_SCORE_MODULE})
        _write_json(directory / _LOGIT_SCORE_DIRECTORY / "config.json", score_tokens._asdict())
    _write_json(directory / "modules.json", modules)


def _format_template(prompt: Prompt) -> str:
    """A template cannot express `BOUNDARY`, so sentence-transformers may merge tokens across one."""
    assert prompt.instruction_layout
    return (
        f"{{% if messages[0].role == 'system' %}}{_format_layout(prompt.instruction_layout)}"
        f"{{% else %}}{_format_layout(prompt.layout)}{{% endif %}}"
    )


def _format_layout(layout: Layout) -> str:
    expressions = (
        json.dumps(part.replace(BOUNDARY, ""))
        if isinstance(part, str)
        else f"messages[{_MESSAGE_INDICES[part.role]}].content"
        for part in layout
    )
    return f"{{{{ {' + '.join(expressions)} }}}}"


def _write_json(file: Path, content: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content, indent=2) + "\n")
