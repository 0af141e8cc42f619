"""DeBERTa-v2 and v3: BERT with disentangled attention over relative positions."""

from dataclasses import replace
from typing import Any

from resift.models.architectures.base import UnsupportedArchitectureError, parse_activation
from resift.models.architectures.bert import Bert, LayerNames
from resift.models.checkpoint import Checkpoint
from resift.models.heads import Dense, Head
from resift.models.ops import RelativePositions


class Deberta(Bert):
    base_model_prefix = "deberta"
    layer_names = LayerNames(
        query="attention.self.query_proj", key="attention.self.key_proj", value="attention.self.value_proj"
    )

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = self._config = checkpoint.config
        hidden_size = config["hidden_size"]
        if (
            not config.get("relative_attention")
            or _read_options(config, "pos_att_type") != {"c2p", "p2c"}
            or config.get("conv_kernel_size", 0) > 0
            or config.get("embedding_size", hidden_size) != hidden_size
        ):
            raise UnsupportedArchitectureError
        super().__init__(checkpoint)
        self.has_token_types = config.get("type_vocab_size", 0) > 0
        self.has_absolute_positions = config.get("position_biased_input", True)
        self.attention_configs = [
            replace(
                attention,
                head_size=config.get("attention_head_size", attention.head_size),
                relative_positions=self._read_relative_positions(layer),
            )
            for layer, attention in enumerate(self.attention_configs)
        ]

    def to_bert_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return {"layer_norm_eps": 1e-7, **config, "classifier_dropout": config.get("cls_dropout")}

    def make_default_head(self, dropout: float) -> Head:
        name = self._config.get("pooler_hidden_act", "gelu")
        activation = "tanh" if name == "tanh" else parse_activation(name)
        pooler = Dense("pooler.dense", activation, self._config.get("pooler_dropout", 0.0))
        return Head((pooler, Dense("classifier", dropout=dropout)))

    def _read_relative_positions(self, layer: int) -> RelativePositions:
        config = self._config
        names = self.get_layer_names(layer)
        module = names.query.rpartition(".")[0]
        shares_weights = config.get("share_att_key", False)
        max_distance = config.get("max_relative_positions", -1)
        if max_distance < 1:
            max_distance = config.get("max_position_embeddings", 512)
        has_buckets = config.get("position_buckets", -1) > 0
        has_norm = "layer_norm" in _read_options(config, "norm_rel_ebd")
        return RelativePositions(
            embedding=f"{self.prefix}encoder.rel_embeddings",
            norm=f"{self.prefix}encoder.LayerNorm" if has_norm else None,
            eps=self.eps,
            query=names.query if shares_weights else f"{module}.pos_query_proj",
            key=names.key if shares_weights else f"{module}.pos_key_proj",
            span=config["position_buckets"] if has_buckets else max_distance,
            max_distance=max_distance if has_buckets else None,
            dropout=self.dropout,
        )


def _read_options(config: dict[str, Any], key: str) -> set[str]:
    """The value is a list, or a string such as `p2c|c2p`."""
    value = config.get(key) or []
    return {part.strip() for part in (value.lower().split("|") if isinstance(value, str) else value)}
