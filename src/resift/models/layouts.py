"""Checkpoints that ship custom code for an architecture that transformers has under other names.

Their settings and weight names are converted to those of transformers on load. Their code is never read.
"""

import re
from typing import Any

type Config = dict[str, Any]

_JINA_CLASSES = {
    "AutoConfig": "configuration_xlm_roberta.XLMRobertaFlashConfig",
    "AutoModelForSequenceClassification": "modeling_xlm_roberta.XLMRobertaForSequenceClassification",
}
_GTE_CLASSES = {
    "AutoConfig": "configuration.NewConfig",
    "AutoModelForSequenceClassification": "modeling.NewForSequenceClassification",
}
_RENAMES: dict[str, dict[str, str]] = {
    "xlm-roberta": {
        r"\bemb_ln\b": "embeddings.LayerNorm",
        r"\bencoder\.layers\b": "encoder.layer",
        r"\bmixer\.Wqkv\b": "attention.self.{query,key,value}",
        r"\bmixer\.out_proj\b": "attention.output.dense",
        r"\bnorm1\b": "attention.output.LayerNorm",
        r"\bmlp\.fc1\b": "intermediate.dense",
        r"\bmlp\.fc2\b": "output.dense",
        r"\bnorm2\b": "output.LayerNorm",
    },
    "gte": {
        r"^new\b": "gte",
        r"\bencoder\.layer\b": "layers",
        r"\battention\b": "self_attn",
        r"\bqkv_proj\b": "{q_proj,k_proj,v_proj}",
        r"\battn_ln\b": "post_attention_layernorm",
        r"\bup_gate_proj\b": "{up_proj,gate_proj}",
        r"\bmlp_ln\b": "post_mlp_layernorm",
    },
}
"""By `model_type`. Braces list the parts of a fused weight, in the order of its rows."""


def convert_config(config: Config) -> Config:
    """For jina-reranker-v2 or gte-multilingual-reranker, a config with no `auto_map`; else `config`."""
    classes = {key: str(path).rpartition("--")[2] for key, path in (config.get("auto_map") or {}).items()}
    changes = None
    if _JINA_CLASSES.items() <= classes.items():
        changes = _convert_jina_settings(config)
    elif _GTE_CLASSES.items() <= classes.items():
        changes = _convert_gte_settings(config)
    if not changes:
        return config
    replaced_keys = ("auto_map", "position_embedding_type", "rope_scaling", "rope_theta")
    return {key: value for key, value in config.items() if key not in replaced_keys} | changes


def convert_weight_name(config: Config, name: str) -> list[str]:
    """The name in transformers, or for a fused weight the names of its equal parts."""
    for pattern, replacement in _RENAMES.get(config.get("model_type", ""), {}).items():
        name = re.sub(pattern, replacement, name)
    if fused := re.fullmatch(r"(.*)\{(.*)\}(.*)", name):
        return [fused[1] + part + fused[3] for part in fused[2].split(",")]
    return [name]


def _convert_jina_settings(config: Config) -> Config | None:
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("lora_adaptations"):
        return None
    return {"model_type": "xlm-roberta"}


def _convert_gte_settings(config: Config) -> Config | None:
    """Its fixed NTK scaling equals a larger base together with linear scaling."""
    scaling = config.get("rope_scaling") or {"type": "ntk", "factor": 1}
    if (
        config.get("position_embedding_type", "rope") != "rope"
        or config.get("layer_norm_type", "layer_norm") != "layer_norm"
        or config.get("logn_attention_scale")
        or scaling.get("type") != "ntk"
        or scaling.get("mixed_b") is not None
    ):
        return None
    head_size = config["hidden_size"] // config["num_attention_heads"]
    factor = max(float(scaling["factor"]), 1.0)
    return {
        "model_type": "gte",
        "architectures": [re.sub("^New", "Gte", name) for name in config.get("architectures") or ()],
        "rope_parameters": {
            "rope_type": "linear",
            "rope_theta": config.get("rope_theta", 10_000.0) * factor,
            "factor": factor ** (2 / head_size),
        },
    }
