"""A differentiable linear layer whose three matrix products run in int8, on the native engine's kernels."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from resift.engines.native.codegen.compiler import Function, find_host_target, load_function
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import round_up
from resift.engines.native.kernels.gemm import CHUNK_ROW_COUNT, CHUNK_SIZE, MultiplyMatrices, PackMatrix

_MIN_ROW_COUNT = 48
"""With fewer rows, as after pooling, quantizing the weights costs more than it saves."""
_GROUP_BYTES = 200_000
"""Of the right matrix, which a group of work items keeps in the L2 cache."""


def is_int8_supported() -> bool:
    return bool(find_host_target() and _find_parallel_function())


def apply_int8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` on float32 matrices. Shapes that the kernels do not take stay in fp32."""
    target = find_host_target()
    assert target
    if len(x) < _MIN_ROW_COUNT or any(size % target.tile_size for size in weight.shape):
        return torch.nn.functional.linear(x, weight, bias)
    output: Tensor = _Int8Linear.apply(x, weight, bias, target)
    return output


class _Int8Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Target) -> Tensor:
        context.save_for_backward(x, weight)
        context.target = target
        return multiply_matrices(x, weight.T, target, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        needs_x, needs_weight, needs_bias, _ = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            multiply_matrices(gradient, weight, context.target) if needs_x else None,
            multiply_matrices(gradient.T, x, context.target) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
            None,
        )


def multiply_matrices(left: Tensor, right: Tensor, target: Target, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`. Each matrix's contiguous dimension, and the columns, must be whole tiles."""
    row_count, depth = left.shape
    column_count = right.shape[1]
    bias = torch.zeros(column_count) if bias is None else bias.contiguous()
    if len(right) != depth or column_count % target.tile_size or bias.shape != (column_count,):
        raise ValueError(f"Cannot multiply {left.shape} by {right.shape} with a bias of {bias.shape}.")
    _check_float32(bias)
    operands = _pack_matrix(left, True, target), _pack_matrix(right.T, False, target), bias
    output = _allocate_words(row_count * column_count).view(row_count, column_count)
    chunk_count = -(-depth // CHUNK_SIZE)
    group_size = max(1, _GROUP_BYTES // (chunk_count * CHUNK_SIZE * target.tile_size))
    item_count = -(-row_count // target.block_row_count) * -(-column_count // (group_size * target.tile_size))
    addresses = (tensor.data_ptr() for tensor in (*operands, output))
    _run_items(
        MultiplyMatrices(), target, item_count, *addresses, row_count, column_count, chunk_count, group_size
    )
    return output


def _pack_matrix(matrix: Tensor, is_left: bool, target: Target) -> Tensor:
    """`matrix` is [size, depth], as in `PackMatrix`."""
    _check_float32(matrix)
    if 1 not in matrix.stride():
        matrix = matrix.contiguous()
    size, depth = matrix.shape
    is_depth_major = matrix.stride(1) != 1 or depth == 1
    if (size if is_depth_major else depth) % target.tile_size or matrix.stride(int(not is_depth_major)) != 1:
        raise ValueError(f"The rows of {matrix.shape} with strides {matrix.stride()} are not whole tiles.")
    padded_size = round_up(size, target.tile_size)
    chunk_count = -(-depth // CHUNK_SIZE)
    width = target.block_row_count if is_left else target.tile_size
    packed = _allocate_words(round_up(padded_size, width) * chunk_count * CHUNK_ROW_COUNT)
    arguments = matrix.data_ptr(), matrix.stride(int(is_depth_major)), size, depth, packed.data_ptr()
    item_count = padded_size // target.tile_size * chunk_count
    _run_items(PackMatrix(is_left, is_depth_major), target, item_count, *arguments)
    return packed


def _check_float32(tensor: Tensor) -> None:
    if tensor.dtype != torch.float32 or not tensor.is_cpu:
        raise ValueError(f"The kernels take float32 on the CPU, got {tensor.dtype} on {tensor.device}.")


def _allocate_words(word_count: int) -> Tensor:
    return torch.empty(word_count, dtype=torch.float32, device="cpu")


def _run_items(function: Function, target: Target, item_count: int, *arguments: int) -> None:
    run_parallel = _find_parallel_function()
    assert run_parallel
    fields = (ctypes.c_int64 * (2 + len(arguments)))(0, item_count, *arguments)
    run_parallel(load_function(function, target), fields, torch.get_num_threads(), 0)


@functools.cache
def _find_parallel_function() -> Callable[..., None] | None:
    """The entry point of PyTorch's own OpenMP runtime. Other threads would compete with its spinning ones."""
    if function := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        function.restype = None
    return function
