"""Running a program: sharing its batches among threads."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from resift.engines.native.batches import Batch, BatchLayout
from resift.engines.native.codegen.compiler import ARGUMENT_COUNT
from resift.engines.native.kernels.base import Header
from resift.engines.native.kernels.dispatcher import Base
from resift.engines.native.memory import GrowingBuffer
from resift.engines.native.program import Program

type Arrays = Mapping[str, NDArray[Any]]

_DispatcherFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * ARGUMENT_COUNT)


@functools.cache
def _get_yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Workspace:
    """One thread's memory."""

    def __init__(self) -> None:
        self.arena, self.scratch, self.temporaries = GrowingBuffer(), GrowingBuffer(), GrowingBuffer()


class _RunningBatch:
    """Consecutive sequences, in the form that the dispatcher reads. It keeps alive all that it points to."""

    def __init__(self, program: Program, arrays: Arrays, batch: Batch, arena: GrowingBuffer) -> None:
        rows, tokens, segments, int16_tile_count = batch
        token_count = len(tokens)
        phase_ends = program.get_phase_ends(token_count, len(rows))
        arena_words = arena.reserve(-(-token_count // program.target.tile_size) * program.slab_size)

        bases = np.zeros(len(Base) + len(program.bindings), np.int64)
        bases[Base.ARENA] = arena_words.ctypes.data
        for index, binding in enumerate(program.bindings, len(Base)):
            first_row = rows.start if binding.pooled else tokens.start
            bases[index] = arrays[binding.name].ctypes.data + 4 * binding.row_size * first_row
        fields = {
            Header.TOKEN_COUNT: token_count,
            Header.SEQUENCE_COUNT: len(rows),
            Header.SEGMENTS: segments.ctypes.data,
            Header.SLAB_SIZE: program.slab_size,
            Header.PHASES: program.phases.ctypes.data,
            Header.PHASE_ENDS: phase_ends.ctypes.data,
            Header.BASES: bases.ctypes.data,
            Header.YIELD_FUNCTION: _get_yield_address(),
            Header.ITEM_COUNT: phase_ends[-1],
            Header.INT16_TILE_COUNT: int16_tile_count,
        }
        self._header = np.array([fields.get(field, 0) for field in Header], np.int64)
        self._program = program
        self._scratch_size = program.get_scratch_size(int(segments[:, :, 1].sum(axis=1).max()))
        self._referenced = arrays, segments, phase_ends, arena_words, bases

    @property
    def unclaimed_item_count(self) -> int:
        return int(self._header[Header.ITEM_COUNT] - self._header[Header.NEXT_ITEM])

    def run_items(self, workspace: _Workspace) -> None:
        """Claim and run work items until none remain, in one native call that releases the GIL."""
        scratch = workspace.scratch.reserve(self._scratch_size)
        temporaries = workspace.temporaries.reserve(self._program.temporaries_size)
        addresses = [array.ctypes.data for array in (self._header, scratch, temporaries)]
        _DispatcherFunction(self._program.dispatcher_address)(*addresses, *[0] * (ARGUMENT_COUNT - 3))


class _Job:
    """Each thread runs batches of its own. Once all have started, it steals work from the others'."""

    def __init__(self, program: Program, arrays: Arrays, layout: BatchLayout) -> None:
        self._program = program
        self._arrays = arrays
        self._pending = iter(layout.batches)
        self._running: dict[_Workspace, _RunningBatch] = {}
        self._lock = threading.Lock()
        self.cancelled = False

    def run_batches(self, workspace: _Workspace) -> None:
        while not self.cancelled and (batch := self._take_batch(workspace)):
            batch.run_items(workspace)

    def _take_batch(self, workspace: _Workspace) -> _RunningBatch | None:
        with self._lock:
            # Work stealing starts only when `_pending` is empty, so no other thread uses this arena.
            if pending := next(self._pending, None):
                batch = _RunningBatch(self._program, self._arrays, pending, workspace.arena)
                self._running[workspace] = batch
                return batch
            unfinished = [batch for batch in self._running.values() if batch.unclaimed_item_count > 0]
            return max(unfinished, key=lambda batch: batch.unclaimed_item_count, default=None)


class Runner:
    """A pool of threads with their memory. Concurrent calls are serialized."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self.reset_threads()
        _runners.add(self)

    def reset_threads(self) -> None:
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(max(1, self._thread_count - 1), "resift")
        self._workspaces: list[_Workspace] = []

    def run_program(self, program: Program, arrays: Arrays, layout: BatchLayout) -> None:
        """`arrays` has an array for each of the program's bindings. The caller checks any indices in them."""
        _check_arrays(program, arrays, layout)
        job = _Job(program, arrays, layout)
        helper_count = min(self._thread_count - 1, layout.get_row_count(False) // program.target.tile_size)
        with self._lock:
            # After an interrupt, a helper may still be using these, so only a finished call returns them.
            workspaces = self._workspaces or [_Workspace() for _ in range(self._thread_count)]
            self._workspaces = []
            helpers: list[Future[None]] = []
            try:
                with suppress(RuntimeError):  # No thread can start once the main thread has ended.
                    for workspace in workspaces[1 : 1 + helper_count]:
                        helpers.append(self._pool.submit(job.run_batches, workspace))
                job.run_batches(workspaces[0])
                for helper in helpers:
                    if not helper.cancel():
                        helper.result()
            finally:
                job.cancelled = True
            self._workspaces = workspaces


def _check_arrays(program: Program, arrays: Arrays, layout: BatchLayout) -> None:
    for binding in program.bindings:
        array = arrays[binding.name]
        expected_size = binding.row_size * layout.get_row_count(binding.pooled)
        if (
            array.itemsize != 4
            or not array.flags.c_contiguous
            or (binding.row_size and array.size != expected_size)
        ):
            raise ValueError(
                f"{binding.name} must be {expected_size} contiguous 4-byte values, "
                f"got {array.dtype} of shape {array.shape}."
            )


_runners: WeakSet[Runner] = WeakSet()


def _reset_runners() -> None:
    """A forked child has none of its parent's threads, and may have inherited a lock that one held."""
    for runner in _runners:
        runner.reset_threads()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_runners)
