"""Turning traced nodes into the dispatcher's tables: phases, buffer offsets and kernel addresses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from resift.engines.native.codegen.compiler import load_function
from resift.engines.native.codegen.targets import Target
from resift.engines.native.graph import Binding, Node, Operand, Slice, Tensor, fuse_nodes
from resift.engines.native.kernels.base import SequenceKernel
from resift.engines.native.kernels.dispatcher import COMMAND_SIZE, Base, Dispatcher


class _ChannelAllocator:
    """First-fit allocation of ranges of channels."""

    def __init__(self, padding: int) -> None:
        self._padding = padding
        self._live: dict[Tensor, range] = {}
        self.offsets: dict[Tensor, int] = {}
        self.channel_count = 0

    def allocate(self, tensor: Tensor) -> None:
        size, start = tensor.size + self._padding, 0
        for taken in sorted(self._live.values(), key=lambda channels: channels.start):
            if start + size <= taken.start:
                break
            start = taken.stop
        self._live[tensor] = range(start, start + size)
        self.offsets[tensor] = start
        self.channel_count = max(self.channel_count, start + size)

    def release(self, tensor: Tensor) -> None:
        self._live.pop(tensor, None)


@dataclass(frozen=True)
class _PhaseKind:
    """How many work items a phase has: one per tile of tokens or sequences, or some per sequence."""

    token_tile_items: int = 0
    pooled_tile_items: int = 0
    sequence_items: int = 0
    node: Node | None = None
    """A sequence kernel reads other tiles than it writes, so it shares its phase with no other node."""


def _get_phase_kind(node: Node) -> _PhaseKind:
    if isinstance(node.kernel, SequenceKernel):
        return _PhaseKind(sequence_items=node.kernel.part_count, node=node)
    pooled = node.list_tensors()[0].pooled
    return _PhaseKind(token_tile_items=int(not pooled), pooled_tile_items=int(pooled))


class Program:
    """All token-wise nodes between two sequence kernels form one phase, which runs tile by tile.

    A tensor that stays within a phase is a temporary of the thread, and so stays in its cache. The others lie
    in the batch's arena, which has a slab per tile.
    """

    def __init__(self, nodes: Sequence[Node], target: Target) -> None:
        self.target = target
        self.nodes = fuse_nodes(nodes)  # They keep alive the arrays whose addresses the commands hold.
        self.kernels = list(dict.fromkeys(node.kernel for node in self.nodes))
        self.dispatcher_address = load_function(Dispatcher(), target)
        operands = (operand for node in self.nodes for operand in (node.output, *node.inputs))
        self.bindings = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Binding)))

        self.outputs = [node.output for node in self.nodes if isinstance(node.output, Binding)]

        phases = [(kind, list(group)) for kind, group in groupby(self.nodes, _get_phase_kind)]
        self._item_counts = np.array(
            [(kind.token_tile_items, kind.pooled_tile_items, kind.sequence_items) for kind, _ in phases]
        )
        # Linear layers overrun their tensors by less than a block of rows.
        self._temporaries = _ChannelAllocator(target.block_row_count)
        self._slab = _ChannelAllocator(target.block_row_count)
        self._allocate_tensors([group for _, group in phases])
        self.temporaries_size = self._temporaries.channel_count * target.tile_size
        self.slab_size = self._slab.channel_count * target.tile_size

        self._commands = [np.array(list(map(self._encode_command, group)), np.int64) for _, group in phases]
        self.phases = np.array([(table.ctypes.data, len(table)) for table in self._commands], np.int64)

    def get_phase_ends(self, token_count: int, sequence_count: int) -> NDArray[np.int64]:
        """0, and then the number of work items up to the end of each phase."""
        tile_size = self.target.tile_size
        unit_counts = -(-token_count // tile_size), -(-sequence_count // tile_size), sequence_count
        return np.cumulative_sum(self._item_counts @ unit_counts, dtype=np.int64, include_initial=True)

    def get_scratch_size(self, max_length: int) -> int:
        return max(kernel.get_scratch_size(self.target, max_length) for kernel in self.kernels)

    def _allocate_tensors(self, phases: list[list[Node]]) -> None:
        last_uses = {
            tensor: (phase_index, node)
            for phase_index, phase in enumerate(phases)
            for node in phase
            for tensor in node.list_tensors()
        }
        for phase_index, phase in enumerate(phases):
            for node in phase:
                tensors = node.list_tensors()
                for tensor in tensors:
                    if tensor not in self._slab.offsets and tensor not in self._temporaries.offsets:
                        is_local = last_uses[tensor][0] == phase_index
                        is_local &= not isinstance(node.kernel, SequenceKernel)
                        (self._temporaries if is_local else self._slab).allocate(tensor)
                for tensor in tensors:
                    if last_uses[tensor][1] is node:
                        self._temporaries.release(tensor)
                        self._slab.release(tensor)

    def _encode_command(self, node: Node) -> list[int]:
        command = [load_function(node.kernel, self.target)]
        for operand in (node.output, *node.inputs):
            command += self._encode_operand(operand, isinstance(node.kernel, SequenceKernel))
        return command + [Base.ABSOLUTE, 0] * ((COMMAND_SIZE - len(command)) // 2)

    def _encode_operand(self, operand: Operand, spans_tiles: bool) -> tuple[int, int]:
        if isinstance(operand, Binding):
            return len(Base) + self.bindings.index(operand), 0
        if isinstance(operand, np.ndarray):
            return Base.ABSOLUTE, operand.ctypes.data
        view = operand if isinstance(operand, Slice) else Slice(operand, 0)
        base, allocator = Base.ARENA if spans_tiles else Base.SLAB, self._slab
        if view.tensor in self._temporaries.offsets:
            base, allocator = Base.TEMPORARIES, self._temporaries
        return base, 4 * self.target.tile_size * (allocator.offsets[view.tensor] + view.first_channel)
