"""CUDA graphs for scoring. A replay is one call, where eager execution launches each kernel from Python."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from resift.engines.torch.packed import PackedBatch, make_host_buffer, make_prefix_buffer
from resift.inputs.prefixes import SharedPrefixes
from resift.inputs.sequences import PackedSequences

MAX_TOKENS = 65536

_capture_lock = threading.Lock()


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Tensor


def make_padded_buffers(
    sequences: PackedSequences, prefixes: SharedPrefixes | None, pinned: bool
) -> tuple[int, list[Tensor]]:
    """The padded token count, and the host buffers of a batch that is padded to one of a few shapes."""
    token_count = round_up_to_bucket(len(sequences.input_ids), min_step=256, steps_per_doubling=4)
    sequence_count = round_up_to_bucket(len(sequences), min_step=16, steps_per_doubling=1)
    buffers = [make_host_buffer(sequences, token_count, sequence_count, pinned)]
    if prefixes:
        distinct_count = round_up_to_bucket(len(prefixes.distinct_tokens), min_step=256, steps_per_doubling=4)
        buffers.append(make_prefix_buffer(prefixes, token_count, distinct_count, pinned))
    return token_count, buffers


def view_padded_buffers(buffers: list[Tensor], token_count: int, max_length: int) -> PackedBatch:
    batch = PackedBatch.from_buffer(buffers[0], token_count, max_length)
    return batch.share_prefixes(buffers[1]) if len(buffers) > 1 else batch


class CudaGraphRunner:
    """Pads a batch to one of a few shapes. A shape is captured on its second occurrence."""

    def __init__(
        self, forward: Callable[[PackedBatch], Tensor], device: torch.device, max_length: int
    ) -> None:
        self._forward = forward
        self._device = device
        self._max_length = max_length
        self._graphs: dict[tuple[int, ...], CapturedGraph | None] = {}
        # One graph runs at a time, so all share one memory pool and one stream.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def __call__(self, sequences: PackedSequences, prefixes: SharedPrefixes | None) -> Tensor:
        token_count, host_buffers = make_padded_buffers(sequences, prefixes, pinned=True)
        shape = (token_count, *map(len, host_buffers))
        if shape not in self._graphs:
            self._graphs[shape] = None
            return self._forward(PackedBatch.from_sequences(sequences, self._device, prefixes))
        with torch.cuda.device(self._device):
            captured = self._graphs[shape] or self._capture_graph(host_buffers, token_count)
            self._graphs[shape] = captured
            for device_buffer, host_buffer in zip(captured.inputs, host_buffers, strict=True):
                device_buffer.copy_(host_buffer, non_blocking=True)
            captured.graph.replay()
            return captured.outputs[: len(sequences)].clone()

    def _capture_graph(self, host_buffers: list[Tensor], token_count: int) -> CapturedGraph:
        inputs = [buffer.to(self._device) for buffer in host_buffers]
        batch = view_padded_buffers(inputs, token_count, self._max_length)
        with torch.cuda.stream(self._stream):
            self._forward(batch)  # Libraries initialize themselves on a first run, which cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with (
            guard_capture(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = self._forward(batch)
        return CapturedGraph(graph, inputs, outputs)


@contextmanager
def guard_capture() -> Iterator[None]:
    """A process can capture one graph at a time, and freeing another graph meanwhile is a CUDA error."""
    with _capture_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def round_up_to_bucket(size: int, min_step: int, steps_per_doubling: int) -> int:
    step = max(min_step, (1 << (size - 1).bit_length()) // (2 * steps_per_doubling))
    return -(-size // step) * step
