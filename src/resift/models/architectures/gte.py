"""GTE: BERT with rotary positions and a gated feed-forward."""

from dataclasses import replace
from typing import Any

from resift.models.architectures.bert import Bert, LayerNames
from resift.models.architectures.rotary import read_rotary
from resift.models.checkpoint import Checkpoint
from resift.models.ops import Ops


class Gte(Bert):
    base_model_prefix = "gte"
    layer_prefix = "layers"
    layer_names = LayerNames(
        query="self_attn.q_proj",
        key="self_attn.k_proj",
        value="self_attn.v_proj",
        attention_output="self_attn.o_proj",
        attention_norm="post_attention_layernorm",
        intermediate="mlp.up_proj",
        output="mlp.down_proj",
        output_norm="post_mlp_layernorm",
    )
    has_absolute_positions = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.has_token_types = config.get("type_vocab_size", 1) > 0
        self.intermediate_size = config["intermediate_size"]
        attention = self.attention_configs[0]
        theta, divisors = read_rotary(config, attention.head_size, default_theta=160_000.0)
        self.attention_configs = [
            replace(attention, rope_theta=theta, rope_divisors=divisors)
        ] * self.num_layers

    def to_bert_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return {"attention_probs_dropout_prob": 0.0, **config, "position_embedding_type": "absolute"}

    def compute_intermediate[T](self, ops: Ops[T], x: T, name: str) -> T:
        names = [name.removesuffix("up_proj") + "gate_proj", name]
        gate, up = ops.split_linear(x, names, [self.intermediate_size] * 2)
        return ops.dropout(ops.gated_activation(gate, up, self.activation), self.dropout)
