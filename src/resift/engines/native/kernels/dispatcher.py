"""The function that runs a whole batch, on any number of threads.

A program is a list of phases, and a phase is a list of commands that are run for each of its work items.
Items are numbered through all phases. A thread claims the next number, waits until every item of the earlier
phases is finished, and runs it. So no thread is required: one can finish a batch alone, and others can join
at any time.
"""

from dataclasses import dataclass
from enum import IntEnum

from llvmlite import ir

from resift.engines.native.codegen.compiler import FUNCTION_TYPE
from resift.engines.native.codegen.simd import I64, Builder, Pointer, Value, Variable
from resift.engines.native.kernels.base import MAX_OPERANDS, Header

COMMAND_SIZE = 1 + 2 * MAX_OPERANDS
"""In int64 values: a kernel's address, then each operand's `Base` and byte offset."""
PHASE_SIZE = 2
"""In int64 values: the address of the phase's first command, and the number of commands."""


class Base(IntEnum):
    """What an operand's offset is added to. Larger numbers are the arrays that are bound to a batch."""

    TEMPORARIES = 0
    """The thread's own memory, for tensors that do not outlive a work item."""
    SLAB = 1
    """The part of the arena that holds the work item's tile."""
    ABSOLUTE = 2
    ARENA = 3


@dataclass(frozen=True)
class Dispatcher:
    """Arguments: the addresses of the batch's header, and of the thread's scratch memory and temporaries."""

    def emit_body(self, builder: Builder, *arguments: Value) -> None:
        header = builder.to_pointer(arguments[0])
        phases, phase_ends = (
            builder.to_pointer(header.load_int64(int(field))) for field in (Header.PHASES, Header.PHASE_ENDS)
        )
        phase = Variable(builder.to_index(0))
        number = Variable(header.increment_atomically(Header.NEXT_ITEM))
        with builder.loop_while(lambda: number.value < header.load_int64(int(Header.ITEM_COUNT))):
            # PHASE_ENDS starts with a 0.
            with builder.loop_while(lambda: phase_ends.load_int64(phase.value + 1) < number.value + 1):
                phase.value += 1
            first_number = phase_ends.load_int64(phase.value)
            _wait_for_items(header, first_number)
            commands = builder.to_pointer(phases.load_int64(phase.value * PHASE_SIZE))
            with builder.loop(phases.load_int64(phase.value * PHASE_SIZE + 1)) as command:
                _call_kernel(
                    commands + command * (2 * COMMAND_SIZE), number.value - first_number, *arguments[:3]
                )
            header.increment_atomically(Header.FINISHED_ITEM_COUNT)
            number.value = header.increment_atomically(Header.NEXT_ITEM)


def _wait_for_items(header: Pointer, item_count: Value) -> None:
    builder = header.builder
    counter = (header + 2 * Header.FINISHED_ITEM_COUNT).ir
    with builder.loop_while(
        lambda: Value(builder, builder.ir.load_atomic(counter, "acquire", 8, typ=I64)) < item_count
    ):
        address = header.load_int64(int(Header.YIELD_FUNCTION))
        builder.ir.call(builder.ir.inttoptr(address.ir, ir.FunctionType(ir.VoidType(), []).as_pointer()), [])


def _call_kernel(command: Pointer, item: Value, header: Value, scratch: Value, temporaries: Value) -> None:
    builder = command.builder
    fields = builder.to_pointer(header)
    bases = builder.to_pointer(fields.load_int64(int(Header.BASES)))
    slab = bases.load_int64(int(Base.ARENA)) + item * fields.load_int64(int(Header.SLAB_SIZE)) * 4
    arguments = [item, header, scratch]
    for operand in range(MAX_OPERANDS):
        base = command.load_int64(1 + 2 * operand)
        address = temporaries.where(base < int(Base.SLAB), slab)
        address = address.where(base < int(Base.ABSOLUTE), bases.load_int64(base))
        arguments.append(address + command.load_int64(2 + 2 * operand))
    kernel = builder.ir.inttoptr(command.load_int64(0).ir, FUNCTION_TYPE.as_pointer())
    builder.ir.call(kernel, [argument.ir for argument in arguments])
