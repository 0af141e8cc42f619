"""A checkpoint's tensors, and the constants derived from them, on a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from resift.models.checkpoint import Checkpoint
from resift.models.ops import AttentionConfig, RotaryConfig


class DeviceWeights:
    """Each tensor is read when first used.

    Unless it is trainable, a matrix that is stored in 16 bits stays so under a `dtype` of float32. The
    operation that reads it converts it.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, trainable: bool = False
    ) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self.dtype = dtype
        self.trainable = trainable
        self.tensors: dict[str, Tensor] = {}
        self._constants: dict[object, Tensor] = {}
        """Entries are never replaced, because CUDA graphs hold their addresses."""

    def __getitem__(self, name: str) -> Tensor:
        if self.trainable and (difference := self._checkpoint.row_differences.get(name)):
            rows = [self[difference.source][row : row + 1] for row in difference.rows]
            return rows[0] - rows[1] if len(rows) == 2 else rows[0]
        if name not in self.tensors:
            tensor = self._read_tensor(name)
            self.tensors[name] = torch.nn.Parameter(tensor) if self.trainable else tensor
        return self.tensors[name]

    def get_weight(self, *modules: str) -> Tensor:
        """The weights of `modules`, concatenated along the output dimension."""
        return self._concatenate_tensors(tuple(f"{module}.weight" for module in modules))

    def get_bias(self, *modules: str) -> Tensor | None:
        names = tuple(f"{module}.bias" for module in modules)
        return self._concatenate_tensors(names) if names[0] in self._checkpoint else None

    def get_rotary_table(self, rotary: RotaryConfig, min_length: int) -> Tensor:
        """[positions, 2, 1, head_size]: cos and sin."""
        length = 1 << (min_length - 1).bit_length()
        if (rotary, length) not in self._constants:
            table = torch.from_numpy(np.stack(rotary.compute_tables(length), axis=1)[:, :, None])
            self._constants[rotary, length] = table.to(self._device, self.dtype)
        return self._constants[rotary, length]

    def get_position_projections(self, config: AttentionConfig) -> Tensor:
        """`Checkpoint.read_position_projections`, stacked. They have no gradient."""
        if config not in self._constants:
            projections = torch.from_numpy(np.stack(self._checkpoint.read_position_projections(config)))
            self._constants[config] = projections.to(self._device, self.dtype)
        return self._constants[config]

    def _read_tensor(self, name: str) -> Tensor:
        tensor = _convert_array(self._checkpoint.read_stored(name))
        stays_half = tensor.ndim == 2 and tensor.itemsize < self.dtype.itemsize and not self.trainable
        return tensor.to(self._device, tensor.dtype if stays_half else self.dtype)

    def _concatenate_tensors(self, names: tuple[str, ...]) -> Tensor:
        if len(names) == 1:
            return self[names[0]]
        if self.trainable:
            return torch.cat([self[name] for name in names])
        if names not in self._constants:
            self._constants[names] = torch.cat([self._read_tensor(name) for name in names])
        return self._constants[names]


def _convert_array(array: NDArray[Any]) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
