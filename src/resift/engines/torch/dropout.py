"""Dropout. On a CPU, drawing a random number for every activation would take a fifth of a training step."""

import numpy as np
import torch
from torch import Tensor

_OFFSET_COUNT = 1 << 20

_mask_buffers: dict[tuple[float, torch.dtype], Tensor] = {}


def apply_dropout(x: Tensor, rate: float) -> Tensor:
    """On a CPU, the mask is a slice at a random offset of one long buffer of independent draws.

    As a view, it also takes no memory until the backward pass.
    """
    if not rate or x.device.type != "cpu":
        return torch.nn.functional.dropout(x, rate) if rate else x
    size = x.numel()
    if len(buffer := _mask_buffers.get((rate, x.dtype), x[:0])) < size + _OFFSET_COUNT:
        # A longer buffer begins with the shorter one, so a mask does not depend on what ran before.
        is_kept = np.random.default_rng(0).random(size + 2 * _OFFSET_COUNT, np.float32) >= rate
        buffer = _mask_buffers[rate, x.dtype] = (torch.from_numpy(is_kept) / (1 - rate)).to(x.dtype)
    offset = int(torch.randint(_OFFSET_COUNT, ()))
    return x * buffer[offset : offset + size].view(x.shape)
