"""The instruction sets that kernels are compiled for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]
    """The CPU features that it requires, under LLVM's names."""
    int8_instruction: Literal["pmaddubsw", "vpdpbusd", "sdot"]
    lane_count: int
    """32-bit lanes per vector."""
    tile_vector_count: int
    block_row_count: int
    """A matrix product keeps `block_row_count * tile_vector_count` accumulators in registers."""
    portable: bool = False
    """Lower dot products to generic IR of the same arithmetic, so that any CPU can run this target."""

    @property
    def tile_size(self) -> int:
        return self.lane_count * self.tile_vector_count

    @property
    def accumulates_int16(self) -> bool:
        """Whether int8 products are summed in 16 bits, which bounds the norms of their operands."""
        return self.int8_instruction == "pmaddubsw"

    @property
    def zero_point(self) -> int:
        """Added to int8 activations. The x86 instructions take one unsigned operand."""
        return 0 if self.int8_instruction == "sdot" else 128


TARGETS = (
    Target("avx512-vnni", ("avx512f", "avx512bw", "avx512vl", "avx512vnni"), "vpdpbusd", 16, 2, 12),
    Target("avx-vnni", ("avx2", "fma", "f16c", "avxvnni"), "vpdpbusd", 8, 2, 6),
    Target("avx2", ("avx2", "fma", "f16c"), "pmaddubsw", 8, 2, 6),
    Target("arm64-sdot", ("dotprod",), "sdot", 4, 4, 6),
)
"""Fastest first."""


def select_target(cpu_features: Mapping[str, bool]) -> Target | None:
    return next((target for target in TARGETS if all(map(cpu_features.get, target.features))), None)
