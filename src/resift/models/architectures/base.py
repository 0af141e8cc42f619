"""The stages that every architecture has."""

from abc import ABC, abstractmethod

from resift.models.checkpoint import Checkpoint
from resift.models.heads import Head
from resift.models.ops import Activation, AttentionConfig, Ops

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class UnsupportedArchitectureError(Exception):
    """The checkpoint uses a variant that only transformers implements."""


def parse_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedArchitectureError(name)
    return _ACTIVATIONS[name]


class Architecture(ABC):
    """Embeddings, blocks, pooling and a head. A layer is two blocks: attention, then feed-forward."""

    base_model_prefix: str
    probe_weight = "embeddings.word_embeddings.weight"
    """A weight that every base model of the family has."""
    hidden_size: int
    attention_configs: list[AttentionConfig]
    """One per layer."""
    head: Head

    def __init__(self, checkpoint: Checkpoint) -> None:
        # A bare encoder, as sentence-transformers saves it, has no prefix on its weights.
        has_prefix = f"{self.base_model_prefix}.{self.probe_weight}" in checkpoint
        self.prefix = f"{self.base_model_prefix}." if has_prefix else ""

    @property
    def num_layers(self) -> int:
        return len(self.attention_configs)

    @property
    def is_causal(self) -> bool:
        """If so, sequences with a common prefix have equal hidden states over that prefix."""
        return all(config.causal for config in self.attention_configs)

    @abstractmethod
    def embed_tokens[T](self, ops: Ops[T]) -> T: ...

    @abstractmethod
    def attention_block[T](self, ops: Ops[T], x: T, layer: int, pool: bool) -> T:
        """With `pool`, the result is only the vector of the one token that the head reads."""

    @abstractmethod
    def feed_forward_block[T](self, ops: Ops[T], x: T, layer: int) -> T: ...

    def apply_final_norm[T](self, ops: Ops[T], x: T) -> T:
        return x

    def encode_sequences[T](self, ops: Ops[T]) -> T:
        """From token ids to one vector per sequence, which is the head's input."""
        return self.run_blocks(ops, self.embed_tokens(ops), range(2 * self.num_layers))

    def run_blocks[T](self, ops: Ops[T], x: T, blocks: range) -> T:
        """If `blocks` includes the last one, the result is pooled."""
        reads_one_token = self.head.pooling != "mean"
        for layer, is_feed_forward in (divmod(block, 2) for block in blocks):
            if is_feed_forward:
                x = self.feed_forward_block(ops, x, layer)
            else:
                x = self.attention_block(ops, x, layer, pool=reads_one_token and layer == self.num_layers - 1)
        if blocks.stop < 2 * self.num_layers:
            return x
        x = self.apply_final_norm(ops, x)
        return x if reads_one_token else ops.pool_tokens(x, "mean")
