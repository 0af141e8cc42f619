"""Rejection of checkpoints that would run, but give other scores than their reference implementation.

These checks read only settings files, so a hub model is rejected before its weights are downloaded.
"""

from typing import Any

from resift.errors import ResiftError
from resift.inputs.prompts import Prompt
from resift.models.chat_template import get_template_kwargs
from resift.models.checkpoint import CheckpointConfig
from resift.models.heads import has_scoring_modules, is_saved_as_classifier, raise_missing_head
from resift.models.prompts import PROMPT_REMEDY, is_scored_by_builtin_prompt

_MODULE_CONFIG_FILE = "sentence_bert_config.json"
_LOADING_KWARGS = (
    "model_args",
    "model_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "config_args",
    "config_kwargs",
)
_SUPPORTED_KWARGS = {
    "max_length",
    # The rest do not change the fp32 logit of a pair that fits in max_length.
    "attn_implementation",
    "dtype",
    "pad_to_multiple_of",
    "padding",
    "padding_side",
    "return_tensors",
    "torch_dtype",
    "truncation",
    "trust_remote_code",
}


def check_supported(checkpoint: CheckpointConfig) -> None:
    """The checks that apply both to scoring and to training."""
    config = checkpoint.config
    has_custom_model = any(
        auto_class.endswith(("AutoModel", "Classification")) for auto_class in config.get("auto_map", ())
    )
    if has_custom_model or any(
        not module["type"].startswith("sentence_transformers.") for module in checkpoint.modules
    ):
        raise ResiftError(f"{checkpoint.name} needs code from its repository, which resift never runs.")
    if config.get("quantization_config"):
        raise ResiftError(
            f"{checkpoint.name} has quantized weights (quantization_config in config.json), which resift "
            "cannot read. Use the fp32, fp16 or bf16 checkpoint; precision='int8' quantizes it on load."
        )
    _check_module_settings(checkpoint)


def check_scoring_head(checkpoint: CheckpointConfig, prompt: Prompt | None) -> None:
    """Training can add a head to a model that fails this check."""
    if has_scoring_modules(checkpoint) or is_scored_by_builtin_prompt(checkpoint, prompt):
        return
    if len(checkpoint.modules) < 2 and is_saved_as_classifier(checkpoint):
        return
    architecture = (checkpoint.config.get("architectures") or [""])[0]
    if architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
        raise ResiftError(
            f"{checkpoint.name} is a generative model ({architecture}) whose prompt and answer tokens are "
            "unknown. Save it as a sentence-transformers CrossEncoder with a chat template or, if it has a "
            f"built-in prompt, {PROMPT_REMEDY}."
        )
    raise_missing_head(checkpoint)


def get_processing_kwargs(checkpoint: CheckpointConfig) -> dict[str, Any]:
    """The keyword arguments with which sentence-transformers calls the tokenizer."""
    groups = checkpoint.read_json(_MODULE_CONFIG_FILE).get("processing_kwargs") or {}
    length = {key: value for key, value in get_template_kwargs(checkpoint).items() if key == "max_length"}
    return {**(groups.get("text") or {}), **(groups.get("common") or {}), **length}


def _check_module_settings(checkpoint: CheckpointConfig) -> None:
    settings = checkpoint.read_json(_MODULE_CONFIG_FILE)
    groups = {name: settings.get(name) or {} for name in _LOADING_KWARGS}
    groups["processing_kwargs"] = get_processing_kwargs(checkpoint)
    for name, kwargs in groups.items():
        supported = _SUPPORTED_KWARGS if name == "processing_kwargs" else _SUPPORTED_KWARGS - {"max_length"}
        if unsupported := {key: value for key, value in kwargs.items() if key not in supported}:
            raise ResiftError(
                f"{checkpoint.name} sets {name} {unsupported} in {_MODULE_CONFIG_FILE}, which resift does "
                "not apply. Score this model with sentence-transformers, or use another."
            )
    excludes_prompt = any(not config.get("include_prompt", True) for config in checkpoint.module_configs)
    if excludes_prompt and checkpoint.prompt and has_scoring_modules(checkpoint):
        raise ResiftError(
            f"{checkpoint.name} pools with include_prompt=False and has a default prompt, but resift pools "
            "over all tokens. Score this model with sentence-transformers, or use another."
        )
