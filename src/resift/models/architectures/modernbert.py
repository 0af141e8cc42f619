"""ModernBERT: a norm before each block, rotary positions, local attention and a gated feed-forward."""

from typing import Any

from resift.models.architectures.base import Architecture, UnsupportedArchitectureError, parse_activation
from resift.models.checkpoint import Checkpoint
from resift.models.heads import Dense, Head, Norm, load_head
from resift.models.ops import AttentionConfig, Ops


class ModernBert(Architecture):
    base_model_prefix = "model"
    probe_weight = "embeddings.tok_embeddings.weight"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        self.hidden_size = config["hidden_size"]
        self.intermediate_size = config["intermediate_size"]
        self.eps = config.get("norm_eps", 1e-5)
        self.activation = parse_activation(config.get("hidden_activation", "gelu"))
        self.attention_configs = [
            _read_attention(config, layer) for layer in range(config["num_hidden_layers"])
        ]
        self.embedding_dropout = config.get("embedding_dropout", 0.0)
        self.mlp_dropout = config.get("mlp_dropout", 0.0)
        head_layers = (
            Dense("head.dense", parse_activation(config.get("classifier_activation", "gelu"))),
            Norm("head.norm", self.eps),
            Dense("classifier", dropout=config.get("classifier_dropout", 0.0)),
        )
        self.head = load_head(
            checkpoint, Head(head_layers, "mean" if config.get("classifier_pooling") == "mean" else "first")
        )

    def embed_tokens[T](self, ops: Ops[T]) -> T:
        x = ops.embedding(f"{self.prefix}embeddings.tok_embeddings", "input_ids")
        return ops.dropout(
            ops.layer_norm(x, f"{self.prefix}embeddings.norm", self.eps), self.embedding_dropout
        )

    def attention_block[T](self, ops: Ops[T], x: T, layer: int, pool: bool) -> T:
        module = f"{self.prefix}layers.{layer}"
        config = self.attention_configs[layer]
        normalized = ops.layer_norm(x, f"{module}.attn_norm", self.eps) if layer else x
        query, key, value = ops.split_linear(normalized, [f"{module}.attn.Wqkv"], config.qkv_sizes)
        context = ops.attention(query, key, value, config)
        if pool:
            x, context = (ops.pool_tokens(tokens, self.head.pooling) for tokens in (x, context))
        return ops.add(ops.dropout(ops.linear(context, f"{module}.attn.Wo"), config.dropout), x)

    def feed_forward_block[T](self, ops: Ops[T], x: T, layer: int) -> T:
        module = f"{self.prefix}layers.{layer}"
        normalized = ops.layer_norm(x, f"{module}.mlp_norm", self.eps)
        gate, up = ops.split_linear(normalized, [f"{module}.mlp.Wi"], [self.intermediate_size] * 2)
        intermediate = ops.dropout(ops.gated_activation(gate, up, self.activation), self.mlp_dropout)
        return ops.add(ops.linear(intermediate, f"{module}.mlp.Wo"), x)

    def apply_final_norm[T](self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, f"{self.prefix}final_norm", self.eps)


def _read_attention(config: dict[str, Any], layer: int) -> AttentionConfig:
    """transformers 5 saves `layer_types` and `rope_parameters`; version 4 saves the other keys."""
    if layer_types := config.get("layer_types"):
        is_local = layer_types[layer] == "sliding_attention"
    else:
        is_local = layer % config.get("global_attn_every_n_layers", 3) != 0
    rope = (config.get("rope_parameters") or {}).get(
        "sliding_attention" if is_local else "full_attention", {}
    )
    if rope.get("rope_type", "default") != "default" or config.get("rope_scaling"):
        raise UnsupportedArchitectureError
    theta = config.get("global_rope_theta", 160_000.0)
    if is_local:
        theta = config.get("local_rope_theta", 10_000.0) or theta
    num_heads = config["num_attention_heads"]
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=config["hidden_size"] // num_heads,
        dropout=config.get("attention_dropout", 0.0),
        window=config.get("local_attention", 128) // 2 if is_local else None,
        rope_theta=rope.get("rope_theta", theta),
    )
