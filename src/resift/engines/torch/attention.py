"""Attention within each sequence of a packed batch. Tensors are [tokens, heads, head_size]."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from resift.engines.torch.dropout import apply_dropout
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.relative_positions import PositionProjections
from resift.models.architectures.base import Architecture

WindowBounds = tuple[int | None, int | None]


def compute_attention(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window_bounds: WindowBounds,
    dropout: float,
    positions: PositionProjections | None = None,
) -> Tensor:
    if not positions and supports_flash_attention(query.device, query.dtype, query.shape[-1]):
        return _run_flash_attention(batch, query, key, value, dropout, window_bounds)
    if (group_size := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(group_size, dim=1) for x in (key, value))
    window_mask = None
    if window_bounds != (None, None):
        before, after = (batch.max_length if bound is None else bound for bound in window_bounds)
        window_mask = (
            query.new_ones((batch.max_length, batch.max_length), dtype=torch.bool).triu(-before).tril(after)
        )
    if _is_training_on_cpu(query):
        queries = torch.split(query, batch.lengths)
        return _attend_per_sequence(batch, queries, key, value, dropout, window_mask, positions)
    query, key, value = (batch.pad_tokens(x).transpose(1, 2) for x in (query, key, value))
    if window_bounds == (None, 0):  # Padding comes last, so no token attends to it.
        context = scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
    else:
        mask = batch.attention_mask[:, None, None]
        if window_mask is not None:
            # A padding token attends to itself, because an empty row would make the softmax undefined.
            mask = mask & window_mask | torch.eye(batch.max_length, dtype=torch.bool, device=query.device)
        if positions:
            mask = positions.compute_bias(query, key).masked_fill(~mask, -torch.inf)
        scale = positions.scale if positions else None
        context = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return context.transpose(1, 2)[batch.sequence_indices, batch.position_ids]


def compute_cls_attention(
    batch: PackedBatch, query: Tensor, key: Tensor, value: Tensor, dropout: float
) -> Tensor:
    """`query` has one row per sequence."""
    if supports_flash_attention(query.device, query.dtype, query.shape[-1]):
        return _run_flash_attention(batch, query, key, value, dropout, single_query=True)
    if _is_training_on_cpu(query):
        return _attend_per_sequence(batch, torch.split(query, 1), key, value, dropout)
    key, value = (batch.pad_tokens(x).transpose(1, 2) for x in (key, value))
    mask = batch.attention_mask[:, None, None]
    return scaled_dot_product_attention(query[:, :, None], key, value, mask, dropout)[:, :, 0]


def uses_flash_attention(architecture: Architecture, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether every layer does. The kernel takes no bias, which relative positions need."""
    return all(
        not config.relative_positions and supports_flash_attention(device, dtype, config.head_size)
        for config in architecture.attention_configs
    )


def supports_flash_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    is_half_on_cuda = device.type == "cuda" and dtype != torch.float32
    return is_half_on_cuda and head_size % 8 == 0 and head_size <= 256 and _has_flash_kernel(device)


@cache
def _has_flash_kernel(device: torch.device) -> bool:
    is_ampere_or_later = torch.cuda.get_device_capability(device) >= (8, 0)
    return is_ampere_or_later and torch.backends.cuda.is_flash_attention_available()


def _run_flash_attention(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    window_bounds: WindowBounds = (None, None),
    single_query: bool = False,
) -> Tensor:
    """Call the differentiable FlashAttention operator directly, which pins the kernel.

    The public `varlen_attn` has no dropout, and selects cuDNN on Hopper and later GPUs.
    """
    cu_seqlens = batch.cu_seqlens
    before, after = (-1 if bound is None else bound for bound in window_bounds)
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        torch.arange(len(cu_seqlens), dtype=torch.int32, device=query.device) if single_query else cu_seqlens,
        cu_seqlens,
        1 if single_query else batch.max_length,
        batch.max_length,
        dropout_p=float(dropout),
        is_causal=False,
        return_debug_mask=False,
        window_size_left=before,
        window_size_right=after,
    )[0]
    return output


def _attend_per_sequence(
    batch: PackedBatch,
    queries: Sequence[Tensor],
    key: Tensor,
    value: Tensor,
    dropout: float,
    window_mask: Tensor | None = None,
    positions: PositionProjections | None = None,
) -> Tensor:
    """Avoids padding a training batch of mixed lengths, and keeps the attention scores in the CPU cache."""
    contexts = []
    for tensors in zip(
        queries, torch.split(key, batch.lengths), torch.split(value, batch.lengths), strict=True
    ):
        q, k, v = (x.transpose(0, 1) for x in tensors)
        scores = torch.bmm(q * (positions.scale if positions else q.shape[-1] ** -0.5), k.mT)
        if positions:
            scores = scores + positions.compute_bias(q, k)
        if window_mask is not None:
            scores = scores.masked_fill(~window_mask[: q.shape[1], : k.shape[1]], -torch.inf)
        contexts.append(torch.bmm(apply_dropout(scores.softmax(-1), dropout), v).transpose(0, 1))
    return torch.cat(contexts)


def _is_training_on_cpu(x: Tensor) -> bool:
    return x.requires_grad and x.device.type == "cpu"
