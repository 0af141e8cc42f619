"""A checkpoint's tensors in the form that the kernels read, held in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.linear import Quantize
from resift.engines.native.kernels.matmul import DataType
from resift.inputs.sequences import FloatArray
from resift.models.checkpoint import Checkpoint

type LinearKey = tuple[tuple[str, ...], tuple[DataType, ...]]
"""The names of the layers, and the data types of their `Layouts`."""


@dataclass(frozen=True)
class PackedLinear:
    """Linear layers on one input, ready for `Quantize` and `Linear`."""

    quantize: Quantize
    quantize_operands: list[FloatArray]
    weights: list[FloatArray]
    output_sizes: list[int]

    @property
    def input_size(self) -> int:
        return self.quantize.layouts[0].size


@dataclass(frozen=True)
class WeightStore:
    """All programs of an engine share one."""

    checkpoint: Checkpoint
    target: Target
    max_length: int
    linear_layers: dict[LinearKey, PackedLinear] = field(default_factory=dict)
    _entries: dict[object, Any] = field(default_factory=dict)

    def get_or_create[T](self, key: object, create: Callable[[], T]) -> T:
        if key not in self._entries:
            self._entries[key] = create()
        entry: T = self._entries[key]
        return entry
