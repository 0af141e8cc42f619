"""Learned ways to merge the pooled vectors of a passage's windows into one, before the head.

The tensor names are stored in users' models, so they cannot change.
"""

from dataclasses import dataclass

import numpy as np

from resift.inputs.sequences import FloatArray
from resift.models.checkpoint import Checkpoint
from resift.models.heads import Dense, Head
from resift.models.ops import AttentionConfig, Ops
from resift.models.options import MAX_WINDOWS, MergerKind

_PROJECTION = "merger.describe"
_SCORE = "merger.weigh"
_POSITIONS = "merger.places"
_QKV = ("merger.query", "merger.key", "merger.value")
_ATTENTION_NORM = "merger.mix_norm"
_ATTENTION_OUTPUT = "merger.mix"
_FEED_FORWARD_NORM = "merger.up_norm"
_UP = "merger.up"
_DOWN = "merger.down"
_NUM_HEADS = 4
_EPS = 1e-5
_LOGIT_RANGE = 10


@dataclass(frozen=True)
class Merger:
    """u = tanh(W h + b), α = softmax(w·u) over the windows, and the passage is Σ α h. `size` is that of u.

    A `transformer` first runs one layer across the windows, with an inner size of about `size`.
    """

    kind: MergerKind
    size: int

    @property
    def attention_config(self) -> AttentionConfig:
        return AttentionConfig(_NUM_HEADS, _NUM_HEADS, -(-self.size // _NUM_HEADS))

    def __call__[T](self, ops: Ops[T], x: T) -> T:
        """To `ops`, a passage is a sequence and its windows are the tokens."""
        if self.kind == "transformer":
            normalized = ops.layer_norm(x, _ATTENTION_NORM, _EPS)
            positioned = ops.add(normalized, ops.embedding(_POSITIONS, "position_ids"))
            query, key, value = ops.split_linear(positioned, _QKV, self.attention_config.qkv_sizes)
            x = ops.add(
                x, ops.linear(ops.attention(query, key, value, self.attention_config), _ATTENTION_OUTPUT)
            )
            intermediate = ops.activation(
                ops.linear(ops.layer_norm(x, _FEED_FORWARD_NORM, _EPS), _UP), "gelu"
            )
            x = ops.add(x, ops.linear(intermediate, _DOWN))
        return ops.softmax_pool(x, ops.linear(ops.activation(ops.linear(x, _PROJECTION), "tanh"), _SCORE))

    def initialize_weights(self, checkpoint: Checkpoint, head: Head, seed: int) -> dict[str, FloatArray]:
        """The transformer layer starts as the identity, and the window scores as a copy of the head.

        So a re-ranker starts near the score of its best window. From equal weights, it learns far more
        slowly.
        """
        head_layers = [layer.name for layer in head.layers if isinstance(layer, Dense)]
        first_weight = checkpoint[f"{head_layers[0]}.weight"]
        last_weight = checkpoint[f"{head_layers[-1]}.weight"]
        hidden_size = first_weight.shape[1]
        rng = np.random.default_rng(seed)
        weights = {}

        def add_linear(name: str, output_size: int, input_size: int, gain: float = 1) -> None:
            weights[f"{name}.weight"] = rng.normal(0, gain / input_size**0.5, (output_size, input_size))
            weights[f"{name}.bias"] = np.zeros(output_size)

        add_linear(_PROJECTION, self.size, hidden_size)
        weights[f"{_SCORE}.weight"] = np.zeros((1, self.size))
        if len(head_layers) == 2:
            units = np.argsort(-np.abs(last_weight[0]))[: self.size]  # Those with the largest output weights.
            copied = slice(len(units))
            weights[f"{_PROJECTION}.weight"][copied] = first_weight[units]
            weights[f"{_SCORE}.weight"][0, copied] = last_weight[0, units] * len(first_weight) / len(units)
            if f"{head_layers[0]}.bias" in checkpoint:
                weights[f"{_PROJECTION}.bias"][copied] = checkpoint[f"{head_layers[0]}.bias"][units]
        elif len(head_layers) == 1:  # tanh is near linear for small inputs.
            weights[f"{_PROJECTION}.weight"][0] = first_weight[0] / _LOGIT_RANGE
            weights[f"{_SCORE}.weight"][0, 0] = _LOGIT_RANGE
        if self.kind == "transformer":
            inner_size = self.attention_config.qkv_sizes[0]
            for name in (*_QKV, _UP):
                add_linear(name, inner_size, hidden_size)
            for name in (_ATTENTION_OUTPUT, _DOWN):
                add_linear(name, hidden_size, inner_size, gain=0)
            weights[f"{_POSITIONS}.weight"] = np.zeros((MAX_WINDOWS, hidden_size))
            weights[f"{_ATTENTION_NORM}.weight"] = weights[f"{_FEED_FORWARD_NORM}.weight"] = np.ones(
                hidden_size
            )
        return {name: weight.astype(np.float32) for name, weight in weights.items()}
