"""The operations on PyTorch tensors, all differentiable. Activations are [tokens, hidden], unpadded."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from resift.engines.torch.attention import compute_attention, compute_cls_attention
from resift.engines.torch.dropout import apply_dropout
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.relative_positions import PositionProjections
from resift.engines.torch.weights import DeviceWeights
from resift.models.ops import Activation, AttentionConfig, IdKind, Ops, Pooling, RelativePositions
lazy from resift.engines.torch.int8_linear import apply_int8_linear

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


class TorchOps(Ops[Tensor]):
    def __init__(
        self, weights: DeviceWeights, batch: PackedBatch, training: bool = False, int8: bool = False
    ) -> None:
        """With `int8`, linear layers multiply in int8."""
        self._apply_linear: Callable[..., Tensor] = apply_int8_linear if int8 else functional.linear
        self._weights = weights
        self._batch = batch
        self._training = training
        self._position_rows: dict[tuple[int, int | None], tuple[slice, Tensor]] = {}

    def embedding(self, name: str, ids: IdKind, offset: int = 0) -> Tensor:
        table = self._weights.get_weight(name)
        # A dense gradient would fill a table the size of the vocabulary for each micro-batch.
        sparse = self._training and ids == "input_ids" and table.device.type == "cpu"
        indices = self._batch.select_distinct(getattr(self._batch, ids))
        rows = functional.embedding(indices, table[offset:] if offset else table, sparse=sparse)
        return rows.to(self._weights.dtype)

    def split_linear(self, x: Tensor, names: Sequence[str], sizes: Sequence[int] | None) -> Sequence[Tensor]:
        weight = self._weights.get_weight(*names).to(self._weights.dtype)
        output = self._apply_linear(x, weight, self._weights.get_bias(*names))
        return torch.split(output, list(sizes), dim=-1) if sizes else [output]

    def layer_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        weight = self._weights.get_weight(name)
        return functional.layer_norm(x, weight.shape, weight, self._weights.get_bias(name), eps)

    def rms_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        weight = self._weights.get_weight(name).to(x.dtype)
        heads = x.view(len(x), -1, len(weight))
        return functional.rms_norm(heads, list(weight.shape), weight, eps).flatten(1)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return _ACTIVATIONS[kind](x)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return apply_dropout(x, rate) if self._training else x

    def pool_tokens(self, x: Tensor, pooling: Pooling) -> Tensor:
        cu_seqlens = self._batch.cu_seqlens
        if pooling != "mean":
            indices = cu_seqlens[:-1] if pooling == "first" else cu_seqlens[1:] - 1
            return self._batch.gather_tokens(x, indices.clamp(max=len(self._batch.input_ids) - 1))
        x = self._batch.expand_distinct(x)
        # The extra row accumulates the padding tokens, which belong to no sequence.
        sums = x.new_zeros((len(cu_seqlens), x.shape[-1]), dtype=torch.float32)
        return sums.index_add(0, self._batch.sequence_indices, x.float())[:-1] / cu_seqlens.diff()[:, None]

    def softmax_pool(self, x: Tensor, scores: Tensor) -> Tensor:
        return self._batch.softmax_pool(x, scores)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        query, key, value = (x.view(len(x), -1, config.head_size) for x in (query, key, value))
        batch = self._batch
        if config.rotary:
            table = self._weights.get_rotary_table(config.rotary, batch.max_length)
            query, key = (self._rotate_tokens(x, table) for x in (query, key))
        else:
            query, key = (batch.expand_distinct(x) for x in (query, key))
        value = batch.expand_distinct(value)
        dropout = self._training * config.dropout
        relative = config.relative_positions
        positions = self._project_positions(config, relative) if relative else None
        context = compute_attention(batch, query, key, value, config.window_bounds, dropout, positions)
        return batch.select_distinct(context).flatten(1)

    def cls_attention(
        self, query: Tensor, x: Tensor, key_name: str, value_name: str, config: AttentionConfig
    ) -> Tensor:
        key, value = self.split_linear(x, (key_name, value_name), config.qkv_sizes[1:])
        query, key, value = (y.view(len(y), -1, config.head_size) for y in (query, key, value))
        dropout = self._training * config.dropout
        return compute_cls_attention(self._batch, query, key, value, dropout).flatten(1)

    def _rotate_tokens(self, x: Tensor, table: Tensor) -> Tensor:
        """The rotary embedding, from a row per distinct token to a row per token."""
        batch = self._batch
        cos, sin = table.index_select(0, batch.select_distinct(batch.position_ids)).to(x.dtype).unbind(1)
        return batch.expand_distinct(torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin))

    def _project_positions(
        self, config: AttentionConfig, positions: RelativePositions
    ) -> PositionProjections:
        """Only the positions that this batch's distances select."""
        used, rows = self._get_position_rows(positions)
        if not self._weights.trainable:
            queries, keys = self._weights.get_position_projections(config)[:, :, used]
        else:
            x = self._weights.get_weight(positions.embedding)[used]
            x = self.layer_norm(x, positions.norm, positions.eps) if positions.norm else x
            x = self.dropout(x, positions.dropout)
            queries, keys = (
                self.linear(x, name).view(len(x), config.num_heads, -1).transpose(0, 1)
                for name in (positions.query, positions.key)
            )
        return PositionProjections(queries * config.scale, keys * config.scale, rows, config.scale)

    def _get_position_rows(self, positions: RelativePositions) -> tuple[slice, Tensor]:
        """The range of rows in use, and [length, length] indices into that range."""
        key = positions.span, positions.max_distance
        if key not in self._position_rows:
            length = self._batch.max_length
            rows = positions.compute_rows(length).astype(np.int64)
            by_distance = torch.from_numpy(rows - rows[0]).to(self._batch.input_ids.device)
            self._position_rows[key] = slice(rows[0], rows[-1] + 1), by_distance.unfold(0, length, 1).flip(1)
        return self._position_rows[key]
