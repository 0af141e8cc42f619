"""BERT, and the families that differ from it only in their embeddings, weight names and head."""

from dataclasses import replace
from typing import Any, NamedTuple

from resift.models.architectures.base import Architecture, UnsupportedArchitectureError, parse_activation
from resift.models.checkpoint import Checkpoint
from resift.models.heads import Dense, Head, load_head
from resift.models.ops import AttentionConfig, Ops


class LayerNames(NamedTuple):
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    intermediate: str = "intermediate.dense"
    output: str = "output.dense"
    output_norm: str = "output.LayerNorm"


class Bert(Architecture):
    base_model_prefix = "bert"
    layer_prefix = "encoder.layer"
    layer_names = LayerNames()
    position_offset = 0
    has_token_types = True
    has_absolute_positions = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.to_bert_config(checkpoint.config)
        if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
            raise UnsupportedArchitectureError
        self.hidden_size = config["hidden_size"]
        self.eps = config.get("layer_norm_eps", 1e-12)
        self.activation = parse_activation(config.get("hidden_act", "gelu"))
        self.dropout = config.get("hidden_dropout_prob", 0.1)
        num_heads = config["num_attention_heads"]
        attention_dropout = config.get("attention_probs_dropout_prob", 0.1)
        attention = AttentionConfig(num_heads, num_heads, self.hidden_size // num_heads, attention_dropout)
        self.attention_configs = [attention] * config["num_hidden_layers"]
        for layer in range(self.num_layers):
            if shape := checkpoint.pruned_shapes.get(f"{self.get_layer_names(layer).query}.weight"):
                kept = shape[0] // attention.head_size
                self.attention_configs[layer] = replace(attention, num_heads=kept, num_kv_heads=kept)
        self.projects_embeddings = f"{self.prefix}embeddings_project.weight" in checkpoint
        head_dropout = config.get("classifier_dropout")
        self.head = load_head(
            checkpoint, self.make_default_head(self.dropout if head_dropout is None else head_dropout)
        )

    def to_bert_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return config

    def make_default_head(self, dropout: float) -> Head:
        return Head((Dense(f"{self.prefix}pooler.dense", "tanh"), Dense("classifier", dropout=dropout)))

    def embed_tokens[T](self, ops: Ops[T]) -> T:
        module = f"{self.prefix}embeddings"
        x = ops.embedding(f"{module}.word_embeddings", "input_ids")
        if self.has_token_types:
            x = ops.add(x, ops.embedding(f"{module}.token_type_embeddings", "token_type_ids"))
        if self.has_absolute_positions:
            x = ops.add(
                x, ops.embedding(f"{module}.position_embeddings", "position_ids", self.position_offset)
            )
        x = ops.dropout(ops.layer_norm(x, f"{module}.LayerNorm", self.eps), self.dropout)
        return ops.linear(x, f"{module}_project") if self.projects_embeddings else x

    def attention_block[T](self, ops: Ops[T], x: T, layer: int, pool: bool) -> T:
        names = self.get_layer_names(layer)
        config = self.attention_configs[layer]
        residual = ops.pool_tokens(x, self.head.pooling) if pool else x
        if pool and not config.rotary and not config.relative_positions:
            context = ops.cls_attention(ops.linear(residual, names.query), x, names.key, names.value, config)
        else:
            query, key, value = ops.split_linear(x, (names.query, names.key, names.value), config.qkv_sizes)
            context = ops.attention(query, key, value, config)
            context = ops.pool_tokens(context, self.head.pooling) if pool else context
        output = ops.dropout(ops.linear(context, names.attention_output), self.dropout)
        return ops.add_norm(output, residual, names.attention_norm, self.eps)

    def feed_forward_block[T](self, ops: Ops[T], x: T, layer: int) -> T:
        names = self.get_layer_names(layer)
        intermediate = self.compute_intermediate(ops, x, names.intermediate)
        output = ops.dropout(ops.linear(intermediate, names.output), self.dropout)
        return ops.add_norm(output, x, names.output_norm, self.eps)

    def compute_intermediate[T](self, ops: Ops[T], x: T, name: str) -> T:
        return ops.activation(ops.linear(x, name), self.activation)

    def get_layer_names(self, layer: int) -> LayerNames:
        return LayerNames(*(f"{self.prefix}{self.layer_prefix}.{layer}.{name}" for name in self.layer_names))


class Electra(Bert):
    base_model_prefix = "electra"

    def make_default_head(self, dropout: float) -> Head:
        return Head((Dense("classifier.dense", "gelu", dropout), Dense("classifier.out_proj", None, dropout)))


class Roberta(Bert):
    base_model_prefix = "roberta"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.position_offset = checkpoint.config.get("pad_token_id", 1) + 1

    def make_default_head(self, dropout: float) -> Head:
        return Head((Dense("classifier.dense", "tanh", dropout), Dense("classifier.out_proj", None, dropout)))


class DistilBert(Bert):
    base_model_prefix = "distilbert"
    layer_prefix = "transformer.layer"
    layer_names = LayerNames(
        query="attention.q_lin",
        key="attention.k_lin",
        value="attention.v_lin",
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        intermediate="ffn.lin1",
        output="ffn.lin2",
        output_norm="output_layer_norm",
    )
    has_token_types = False

    def to_bert_config(self, config: dict[str, Any]) -> dict[str, Any]:
        bert_keys = {
            "activation": "hidden_act",
            "attention_dropout": "attention_probs_dropout_prob",
            "dim": "hidden_size",
            "dropout": "hidden_dropout_prob",
            "n_heads": "num_attention_heads",
            "n_layers": "num_hidden_layers",
            "seq_classif_dropout": "classifier_dropout",
        }
        return {bert_keys.get(key, key): value for key, value in config.items()}

    def make_default_head(self, dropout: float) -> Head:
        return Head((Dense("pre_classifier", "relu"), Dense("classifier", dropout=dropout)))
