"""`TorchOps` on Triton kernels. Of these only `add_norm` has a gradient, so training fuses only that."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

from resift.engines.torch.ops import TorchOps
from resift.models.ops import Activation
from resift.progress import log
lazy from resift.engines.torch import triton_kernels

_TILE_ELEMENTS = 2048
_GRADIENT_TILE_COUNT = 8
"""Tiles per program of the backward pass. More give fewer partial sums, and less parallelism."""


class FusedOps(TorchOps):
    def add_norm(self, x: Tensor, residual: Tensor, name: str, eps: float) -> Tensor:
        weights = self._weights.get_weight(name), self._weights.get_bias(name)
        output: Tensor = _AddNorm.apply(x.contiguous(), residual.contiguous(), *weights, eps)
        return output

    def layer_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        if self._weights.trainable:
            return super().layer_norm(x, name, eps)
        return _normalize_rows(x, None, self._weights.get_weight(name), self._weights.get_bias(name), eps)

    def rms_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        if self._weights.trainable:
            return super().rms_norm(x, name, eps)
        return _normalize_rows(x, None, self._weights.get_weight(name), None, eps, is_centered=False)

    def gated_activation(self, gate: Tensor, x: Tensor, kind: Activation) -> Tensor:
        if self._weights.trainable or kind not in ("gelu", "silu"):
            return super().gated_activation(gate, x, kind)
        output = x.new_empty(x.shape)
        row_count, size = x.shape
        grid = row_count, -(-size // 1024)
        arguments = gate, x, output, gate.stride(0), x.stride(0), size, kind == "gelu", 1024
        _launch_kernel(triton_kernels.apply_gate, grid, *arguments)
        return output

    def _rotate_tokens(self, x: Tensor, table: Tensor) -> Tensor:
        if self._weights.trainable:
            return super()._rotate_tokens(x, table)
        positions = self._batch.position_ids
        _, head_count, size = x.shape
        output = x.new_empty((len(positions), head_count, size))
        tile = _round_up_to_power(head_count), _round_up_to_power(size // 2)
        arguments = x, table, positions, self._batch.inverse, output, x.stride(0), head_count, size, *tile
        _launch_kernel(triton_kernels.rotate_heads, (len(positions),), *arguments)
        return output


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, residual, weight)
        ctx.eps = eps
        return _normalize_rows(x, residual, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, residual, weight = ctx.saved_tensors
        row_count, size = x.shape
        tile_rows, tile_columns = _get_tile_shape(size)
        program_count = -(-row_count // (tile_rows * _GRADIENT_TILE_COUNT))
        input_gradients = torch.empty_like(x), torch.empty_like(residual)
        sums = x.new_empty((program_count, 2, size), dtype=torch.float32)
        _launch_kernel(
            triton_kernels.compute_add_norm_gradients,
            (program_count,),
            *(x, residual, weight, gradient.contiguous(), *input_gradients, sums, row_count, ctx.eps),
            *(size, _GRADIENT_TILE_COUNT, tile_rows, tile_columns),
        )
        weight_gradient, bias_gradient = sums.sum(0)
        return *input_gradients, weight_gradient, bias_gradient if ctx.needs_input_grad[3] else None, None


@cache
def select_ops_class(device: torch.device) -> type[TorchOps]:
    """`FusedOps` on a GPU where Triton runs. It needs a C compiler, and a cache directory."""
    if device.type != "cuda":
        return TorchOps
    try:
        x = torch.ones((1, 16), device=device)
        _normalize_rows(x, None, x[0], None, 1.0)
    except Exception as error:  # Triton's errors have no common type.
        log.info("Norms and activations are not fused, because Triton does not run here: %.200s", error)
        return TorchOps
    return FusedOps


def _normalize_rows(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    is_centered: bool = True,
) -> Tensor:
    """If `weight` is shorter than a row of `x`, each head of that size is normalized separately."""
    output = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))
    size = len(weight)
    row_count = x.numel() // size
    tile_rows, tile_columns = _get_tile_shape(size)
    _launch_kernel(
        triton_kernels.normalize_rows,
        (-(-row_count // tile_rows),),
        *(x, residual, weight, bias, output, row_count, x.stride(0), eps),
        *(size, x.shape[1] // size, is_centered, tile_rows, tile_columns),
    )
    return output


def _launch_kernel(kernel: Any, grid: tuple[int, ...], x: Tensor, *arguments: object) -> None:
    with torch.cuda.device(x.device) if x.is_cuda else nullcontext():  # Triton uses the current device.
        kernel[grid](x, *arguments)


def _get_tile_shape(size: int) -> tuple[int, int]:
    column_count = _round_up_to_power(size)
    return max(_TILE_ELEMENTS // column_count, 1), column_count


def _round_up_to_power(size: int) -> int:
    return 1 << (size - 1).bit_length()
