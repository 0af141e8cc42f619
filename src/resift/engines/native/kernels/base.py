"""What every kernel is given, and the two kinds of work item."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

from resift.engines.native.codegen.compiler import ARGUMENT_COUNT
from resift.engines.native.codegen.simd import Builder, Pointer, Value
from resift.engines.native.codegen.targets import Target

MAX_OPERANDS = ARGUMENT_COUNT - 3
SEGMENT_COUNT = 5
"""The ranges of a batch's tokens that make up a sequence. `batches.py` describes them."""
SHARED_SEGMENT_COUNT = 2


class Header(IntEnum):
    """The int64 fields that describe a batch to generated code."""

    TOKEN_COUNT = 0
    SEQUENCE_COUNT = 1
    SEGMENTS = 2
    """The address of `Batch.segments`."""
    SLAB_SIZE = 3
    """Words from one tile of a tensor to its next."""
    PHASES = 4
    PHASE_ENDS = 5
    BASES = 6
    YIELD_FUNCTION = 7
    ITEM_COUNT = 8
    NEXT_ITEM = 9
    FINISHED_ITEM_COUNT = 10
    INT16_TILE_COUNT = 11


@dataclass(frozen=True)
class WorkItem:
    """A kernel's view of one call."""

    builder: Builder
    header: Pointer
    index: Value
    """Of the tile, for a `TileKernel`. For a `SequenceKernel`, `sequence * part_count + part`."""
    scratch: Pointer
    """`Kernel.get_scratch_size` words that belong to the calling thread."""

    def load_field(self, field: Header) -> Value:
        return self.header.load_int64(int(field))


class Kernel(ABC):
    """A frozen dataclass of sizes and settings, from which one function is generated."""

    @abstractmethod
    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None: ...

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        """In words, for a batch whose longest sequence has `max_length` tokens."""
        return 0

    def emit_body(self, builder: Builder, *arguments: Value) -> None:
        index, *addresses = arguments
        header, scratch, output, *operands = map(builder.to_pointer, addresses)
        self.emit(WorkItem(builder, header, index, scratch), output, operands)


class TileKernel(Kernel):
    """A work item is a tile, and each tensor operand points to that tile."""


class SequenceKernel(Kernel):
    """A work item is one of a sequence's `part_count` parts. Tensor operands point to their first tile."""

    @property
    def part_count(self) -> int:
        return 1


def round_up[T: (int, Value)](size: T, multiple: int) -> T:
    return (size + (multiple - 1)) // multiple * multiple
