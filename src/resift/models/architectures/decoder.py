"""Llama, Qwen2 and Qwen3: RMSNorm before each block, grouped-query causal attention, a gated feed-forward."""

from dataclasses import replace
from typing import Any

from resift.models.architectures.base import Architecture, UnsupportedArchitectureError, parse_activation
from resift.models.architectures.rotary import read_rotary
from resift.models.checkpoint import Checkpoint
from resift.models.heads import Dense, Head, ScoreTokens, load_head, make_token_head, read_score_tokens
from resift.models.ops import AttentionConfig, Ops


class Decoder(Architecture):
    """The head reads the last token. It is `score`, or rows of the output embedding for `score_tokens`."""

    base_model_prefix = "model"
    probe_weight = "norm.weight"

    def __init__(self, checkpoint: Checkpoint, score_tokens: ScoreTokens | None = None) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        if not config.get("is_causal", True):
            raise UnsupportedArchitectureError
        is_qwen3 = config["model_type"] == "qwen3"
        self.hidden_size = config["hidden_size"]
        self.intermediate_size = config["intermediate_size"]
        self.eps = config.get("rms_norm_eps", 1e-6)
        self.activation = parse_activation(config.get("hidden_act", "silu"))
        self.has_qk_norm = is_qwen3
        num_heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or (128 if is_qwen3 else self.hidden_size // num_heads)
        theta, divisors = read_rotary(config, head_size, default_theta=10_000.0)
        attention = AttentionConfig(
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            dropout=config.get("attention_dropout") or 0.0,
            causal=True,
            rope_theta=theta,
            rope_divisors=divisors,
        )
        self.attention_configs = [
            replace(attention, window=_read_window(config, layer))
            for layer in range(config["num_hidden_layers"])
        ]

        self.input_embedding = f"{self.prefix}embed_tokens"
        output_embedding = "lm_head"
        if config.get("tie_word_embeddings"):  # A tied table may be stored under either name.
            if f"{self.input_embedding}.weight" not in checkpoint:
                self.input_embedding = output_embedding
            elif f"{output_embedding}.weight" not in checkpoint:
                output_embedding = self.input_embedding
        if score_tokens := read_score_tokens(checkpoint) or score_tokens:
            self.head = make_token_head(checkpoint, output_embedding, score_tokens)
        else:
            self.head = load_head(checkpoint, Head((Dense("score"),), "last"))

    def embed_tokens[T](self, ops: Ops[T]) -> T:
        return ops.embedding(self.input_embedding, "input_ids")

    def attention_block[T](self, ops: Ops[T], x: T, layer: int, pool: bool) -> T:
        module = f"{self.prefix}layers.{layer}"
        config = self.attention_configs[layer]
        normalized = ops.rms_norm(x, f"{module}.input_layernorm", self.eps)
        names = [f"{module}.self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")]
        query, key, value = ops.split_linear(normalized, names, config.qkv_sizes)
        if self.has_qk_norm:
            query = ops.rms_norm(query, f"{module}.self_attn.q_norm", self.eps)
            key = ops.rms_norm(key, f"{module}.self_attn.k_norm", self.eps)
        context = ops.attention(query, key, value, config)
        if pool:
            x, context = (ops.pool_tokens(tokens, self.head.pooling) for tokens in (x, context))
        return ops.add(ops.linear(context, f"{module}.self_attn.o_proj"), x)

    def feed_forward_block[T](self, ops: Ops[T], x: T, layer: int) -> T:
        module = f"{self.prefix}layers.{layer}"
        normalized = ops.rms_norm(x, f"{module}.post_attention_layernorm", self.eps)
        names = [f"{module}.mlp.gate_proj", f"{module}.mlp.up_proj"]
        gate, up = ops.split_linear(normalized, names, [self.intermediate_size] * 2)
        intermediate = ops.gated_activation(gate, up, self.activation)
        return ops.add(ops.linear(intermediate, f"{module}.mlp.down_proj"), x)

    def apply_final_norm[T](self, ops: Ops[T], x: T) -> T:
        return ops.rms_norm(x, f"{self.prefix}norm", self.eps)


def _read_window(config: dict[str, Any], layer: int) -> int | None:
    """`sliding_window` counts the token itself. Llama ignores these keys."""
    size: int | None = config.get("sliding_window", 4096)
    if config["model_type"] == "llama" or not config.get("use_sliding_window") or size is None:
        return None
    if layer_types := config.get("layer_types"):
        is_local = layer_types[layer] == "sliding_attention"
    else:
        is_local = layer >= config.get("max_window_layers", 28)
    return size - 1 if is_local else None
