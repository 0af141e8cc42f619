"""The operations as OpenVINO nodes.

Activations are [1, tokens, hidden], with sequences laid end to end, or [sequences, 1, hidden] once pooled.
Only attention and pooling pad them to [sequences, length, hidden].
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from resift.engines.openvino.runtime import op, ov
from resift.inputs.prefixes import SharedPrefixes
from resift.inputs.scheduler import get_padded_lengths
from resift.inputs.sequences import FloatArray, Indices, IntArray, PackedSequences
from resift.models.checkpoint import Checkpoint
from resift.models.ops import (
    Activation,
    AttentionConfig,
    IdKind,
    Ops,
    Pooling,
    RelativePositions,
    RotaryConfig,
)

type Node = Any

_MASK_VALUE = -1e9
"""Added to the attention score of a masked token. A decoder's scores can exceed 1e4."""
_FP16_MASK_VALUE = -1e4

_ACTIVATIONS = {
    "gelu": partial(op.gelu, approximation_mode="erf"),
    "gelu_tanh": partial(op.gelu, approximation_mode="tanh"),
    "relu": op.relu,
    "silu": op.swish,
    "tanh": op.tanh,
}


def make_constant(values: ArrayLike, dtype: type = np.float32) -> Node:
    return op.constant(np.asarray(values, dtype, order="C"), shared_memory=True)


def make_weight(values: NDArray[Any]) -> Node:
    """A float32 node. If `values` has 16 bits, the constant behind it keeps them."""
    if values.itemsize != 2:
        return make_constant(values)
    element_type = ov.Type.f16 if values.dtype == np.float16 else ov.Type.bf16
    tensor = ov.Tensor(element_type, ov.Shape(values.shape))
    tensor.data.view(np.uint16)[:] = values.view(np.uint16)
    return op.convert(op.constant(tensor, shared_memory=True), np.float32)


def make_axes(*values: int) -> Node:
    return op.constant(np.array(values, np.int64))


def reshape(x: Node, *shape: int) -> Node:
    """A 0 keeps that axis as it is."""
    return op.reshape(x, make_axes(*shape), special_zero=True)


def transpose(x: Node, *axes: int) -> Node:
    return op.transpose(x, make_axes(*axes))


def get_channel_count(x: Node) -> int:
    return int(x.get_output_partial_shape(0)[-1].get_length())


def make_graph_inputs(
    batch: PackedSequences,
    padded_length: int | None = None,
    token_count: int | None = None,
    prefixes: SharedPrefixes | None = None,
) -> list[IntArray]:
    """Tokens are repeated to reach `token_count`. Both sizes are rounded up by default, for few shapes.

    With `prefixes`, the graph's tokens are only the distinct ones.
    """
    padded_length = padded_length or int(get_padded_lengths(batch.lengths).max())
    mask = np.arange(padded_length) < batch.lengths[:, None]
    pad_indices = batch.cu_seqlens[:-1, None] + np.arange(padded_length) * mask
    per_token: list[Indices] = [
        batch.input_ids,
        batch.token_type_ids,
        batch.position_ids,
        np.flatnonzero(mask),
    ]
    if prefixes:
        pad_indices = prefixes.inverse[pad_indices]
        per_token = [x[prefixes.distinct_tokens] for x in per_token]
    token_count = token_count or -(-len(per_token[0]) // 16) * 16
    return [
        x.astype(np.int32) for x in (*(np.resize(x, (1, token_count)) for x in per_token), pad_indices, mask)
    ]


class GraphOps(Ops[Node]):
    def __init__(self, checkpoint: Checkpoint, max_length: int, encoder_precision: str | None = None) -> None:
        """`encoder_precision` is the float precision that the graph is compiled for, if it is an encoder."""
        self.checkpoint = checkpoint
        self._converts_per_batch = encoder_precision == "fp32"
        self._mask_value = _FP16_MASK_VALUE if encoder_precision == "fp16" else _MASK_VALUE
        self._max_length = max_length
        self._inputs = [op.parameter([row_count, -1], np.int32) for row_count in (1, 1, 1, 1, -1, -1)]
        # `unpad_indices` locates each token in the padded batch, and `pad_indices` is the reverse.
        *ids, self._unpad_indices, self._pad_indices, mask = self._inputs
        self._ids = dict(zip(("input_ids", "token_type_ids", "position_ids"), ids, strict=True))
        self._runtime_zero = op.reduce_min(self._ids["position_ids"], make_axes(0, 1))
        self._mask = op.convert(mask, np.float32)
        self._padding_bias = op.multiply(
            op.subtract(make_constant(1), self._mask), make_constant(self._mask_value)
        )
        self._attention_biases: dict[tuple[int | None, int | None], Node] = {}
        self._rotary_tables: dict[RotaryConfig, list[Node]] = {}
        self._position_indices: dict[tuple[int, int | None], tuple[Node, Node, Node]] = {}

    def build_graph(self, outputs: Sequence[Node], *extra_inputs: Node) -> Any:
        """Its inputs are those of `make_graph_inputs`, then `extra_inputs`."""
        return ov.Model(list(outputs), [*self._inputs, *extra_inputs])

    def embedding(self, name: str, ids: IdKind, offset: int = 0) -> Node:
        table = make_weight(self.checkpoint.read_stored(f"{name}.weight")[offset:])
        return op.gather(table, self._ids[ids], make_axes(0))

    def split_linear(self, x: Node, names: Sequence[str], sizes: Sequence[int] | None) -> Sequence[Node]:
        # Separate products run faster than one product and a split.
        return [
            op.add(op.matmul(x, self._make_linear_weight(weight), False, True), make_constant(bias))
            for weight, bias in self.checkpoint.read_linear(names, sizes, stored_dtype=True)
        ]

    def layer_norm(self, x: Node, name: str, eps: float) -> Node:
        normalized = op.mvn(x, make_axes(-1), True, eps, "inside_sqrt")
        x = op.multiply(normalized, make_constant(self.checkpoint[f"{name}.weight"]))
        has_bias = f"{name}.bias" in self.checkpoint
        return op.add(x, make_constant(self.checkpoint[f"{name}.bias"])) if has_bias else x

    def rms_norm(self, x: Node, name: str, eps: float) -> Node:
        weight = self.checkpoint[f"{name}.weight"]
        groups = reshape(x, 0, 0, get_channel_count(x) // len(weight), len(weight))
        mean_square = op.reduce_mean(op.power(groups, make_constant(2)), make_axes(-1), keep_dims=True)
        factor = op.power(op.sqrt(op.add(mean_square, make_constant(eps))), make_constant(-1))
        return reshape(
            op.multiply(op.multiply(groups, factor), make_constant(weight)), 0, 0, get_channel_count(x)
        )

    def activation(self, x: Node, kind: Activation) -> Node:
        return _ACTIVATIONS[kind](x)

    def add(self, x: Node, y: Node) -> Node:
        return op.add(x, y)

    def multiply(self, x: Node, y: Node) -> Node:
        return op.multiply(x, y)

    def pool_tokens(self, x: Node, pooling: Pooling) -> Node:
        if pooling == "mean":
            lengths = op.reduce_sum(self._mask, make_axes(1), keep_dims=True)
            return self._sum_tokens(x, op.divide(self._mask, lengths))
        select_index = op.reduce_min if pooling == "first" else op.reduce_max
        return _gather_rows(x, select_index(self._pad_indices, make_axes(1), keep_dims=True))

    def softmax_pool(self, x: Node, scores: Node) -> Node:
        scores = op.squeeze(self._pad_tokens(scores), make_axes(2))
        return self._sum_tokens(x, op.softmax(op.add(scores, self._padding_bias), -1))

    def attention(self, query: Node, key: Node, value: Node, config: AttentionConfig) -> Node:
        if config.rotary:
            query, key = (self._apply_rotary(x, config.rotary) for x in (query, key))
        query, key, value = (self._split_heads(x, config) for x in (query, key, value))
        scores = op.multiply(op.matmul(query, key, False, True), make_constant(config.scale))
        bias = self._get_attention_bias(config.window_bounds)
        if config.relative_positions:
            bias = op.add(self._compute_position_bias(query, key, config, config.relative_positions), bias)
        probabilities = op.softmax(op.add(scores, bias), -1)
        context = transpose(op.matmul(probabilities, value, False, False), 0, 2, 1, 3)
        return _gather_rows(reshape(context, 0, 0, config.qkv_sizes[0]), self._unpad_indices)

    def cls_attention(
        self, query: Node, x: Node, key_name: str, value_name: str, config: AttentionConfig
    ) -> Node:
        x = self._pad_tokens(x)
        key_weight, value_weight, value_bias = self.checkpoint.read_folded_attention(
            key_name, value_name, config
        )
        queries = _multiply_per_head(reshape(query, 0, config.num_heads, config.head_size), key_weight)
        scores = op.add(op.matmul(queries, x, False, True), op.unsqueeze(self._padding_bias, make_axes(1)))
        context = _multiply_per_head(op.matmul(op.softmax(scores, -1), x, False, False), value_weight)
        return op.add(reshape(context, 0, 1, value_bias.size), make_constant(value_bias.ravel()))

    def _make_linear_weight(self, weight: NDArray[Any]) -> Node:
        """The compiler folds a constant's conversion, and keeps the result in two float32 copies.

        A gather by an index that depends on an input is not folded, and converts as it reads.
        """
        if weight.itemsize != 2 or not self._converts_per_batch:
            return make_weight(weight)
        return op.gather(make_weight(weight[None]), self._runtime_zero, make_axes(0))

    def _pad_tokens(self, x: Node) -> Node:
        """To [sequences, length, hidden]."""
        return _gather_rows(x, self._pad_indices)

    def _sum_tokens(self, x: Node, weights: Node) -> Node:
        return op.matmul(op.unsqueeze(weights, make_axes(1)), self._pad_tokens(x), False, False)

    def _split_heads(self, x: Node, config: AttentionConfig) -> Node:
        """To [sequences, num_heads, length, head_size], repeating the heads that queries share."""
        head_count = get_channel_count(x) // config.head_size
        heads = transpose(reshape(self._pad_tokens(x), 0, 0, head_count, config.head_size), 0, 2, 1, 3)
        if head_count == config.num_heads:
            return heads
        head_indices = np.arange(head_count).repeat(config.num_heads // head_count)
        return op.gather(heads, make_constant(head_indices, np.int32), make_axes(1))

    def _apply_rotary(self, x: Node, rotary: RotaryConfig) -> Node:
        head_size = rotary.head_size
        if rotary not in self._rotary_tables:
            self._rotary_tables[rotary] = [
                op.gather(make_constant(table[:, None]), self._ids["position_ids"], make_axes(0))
                for table in rotary.compute_tables(self._max_length)
            ]
        cos, sin = self._rotary_tables[rotary]
        heads = reshape(x, 0, 0, get_channel_count(x) // head_size, head_size)
        low, high = op.split(heads, op.constant(-1), 2).outputs()
        rotated = op.add(op.multiply(heads, cos), op.multiply(op.concat([high, low], -1), sin))
        return reshape(rotated, 0, 0, get_channel_count(x))

    def _make_position_grid(self) -> tuple[Node, Node]:
        """The positions of the padded length, as [length, 1] for queries and [1, length] for keys."""
        length = op.gather(op.shape_of(self._pad_indices), op.constant(1), make_axes(0))
        keys = op.unsqueeze(op.range(op.constant(0), length, op.constant(1), "i32"), make_axes(0))
        return transpose(keys, 1, 0), keys

    def _compute_position_bias(
        self, query: Node, key: Node, config: AttentionConfig, positions: RelativePositions
    ) -> Node:
        """Each token is multiplied by every position in use, and each score then selects two products."""
        used_rows, *indices = self._get_position_indices(positions)
        position_queries, position_keys = self.checkpoint.read_position_projections(config)
        terms = []
        for x, table, index in zip((query, key), (position_keys, position_queries), indices, strict=True):
            used = op.gather(make_constant(table[None] * config.scale), used_rows, make_axes(2))
            terms.append(op.gather(reshape(op.matmul(x, used, False, True), 0, 0, -1), index, make_axes(2)))
        return op.add(*terms)

    def _get_position_indices(self, positions: RelativePositions) -> tuple[Node, Node, Node]:
        """The rows in use, and where each score is among the flattened products of queries, and of keys."""
        cache_key = positions.span, positions.max_distance
        if cache_key not in self._position_indices:
            queries, keys = self._make_position_grid()
            length = int(get_padded_lengths(np.array([self._max_length], np.int32))[0])
            distances = op.add(op.subtract(queries, keys), make_constant(length - 1, np.int32))
            rows = op.gather(make_constant(positions.compute_rows(length), np.int32), distances, make_axes(0))
            start = op.reduce_min(rows, make_axes(0, 1))
            stop = op.add(op.reduce_max(rows, make_axes(0, 1)), op.constant(1, np.int32))
            offsets = op.subtract(rows, start)
            row_count = op.subtract(stop, start)
            self._position_indices[cache_key] = (
                op.range(start, stop, op.constant(1, np.int32), "i32"),
                op.add(op.multiply(queries, row_count), offsets),
                op.add(op.multiply(keys, row_count), offsets),
            )
        return self._position_indices[cache_key]

    def _get_attention_bias(self, window_bounds: tuple[int | None, int | None]) -> Node:
        if window_bounds not in self._attention_biases:
            bias = op.unsqueeze(self._padding_bias, make_axes(1, 2))
            queries, keys = self._make_position_grid()
            for bound, later, earlier in zip(window_bounds, (queries, keys), (keys, queries), strict=True):
                if bound is not None:
                    is_masked = op.greater(op.subtract(later, earlier), make_constant(bound, np.int32))
                    bias = op.add(
                        bias, op.multiply(op.convert(is_masked, np.float32), make_constant(self._mask_value))
                    )
            self._attention_biases[window_bounds] = bias
        return self._attention_biases[window_bounds]


def _multiply_per_head(x: Node, weight: FloatArray) -> Node:
    """From [sequences, heads, inputs] and [heads, outputs, inputs] to [sequences, heads, outputs]."""
    return transpose(op.matmul(transpose(x, 1, 0, 2), make_constant(weight.mT), False, False), 1, 0, 2)


def _gather_rows(x: Node, indices: Node) -> Node:
    """The vectors of `x`, counted through all its leading axes, in the shape of `indices`."""
    return op.gather(reshape(x, -1, get_channel_count(x)), indices, make_axes(0))
