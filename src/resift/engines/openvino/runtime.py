"""Importing OpenVINO, compiling a graph, and running batches on its streams."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import cycle
from typing import Any

from resift.engines.environment import restore_variable
from resift.inputs.sequences import FloatArray, IntArray

# Importing OpenVINO posts a usage event and writes under the home directory unless this is set.
_OPT_OUT = "OPENVINO_TELEMETRY_OPTOUT"
with restore_variable(_OPT_OUT):
    os.environ[_OPT_OUT] = "1"
    import openvino as ov
    import openvino.opset13 as op

__all__ = ["StreamPool", "compile_graph", "get_core", "op", "ov"]

_ELEMENT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


@functools.cache
def get_core() -> Any:
    return ov.Core()


def compile_graph(graph: Any, precision: str = "fp32", thread_count: int = 1, stream_count: int = 1) -> Any:
    properties = {
        "INFERENCE_PRECISION_HINT": _ELEMENT_TYPES[precision],
        "INFERENCE_NUM_THREADS": thread_count,
        "NUM_STREAMS": stream_count,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # Two processes would pin to the same cores.
    }
    return get_core().compile_model(graph, "CPU", properties)


class StreamPool:
    """For one caller at a time. Not `AsyncInferQueue`, whose callbacks abort an exiting interpreter."""

    def __init__(self, graph: Any, precision: str, thread_count: int, stream_count: int) -> None:
        compiled = compile_graph(graph, precision, thread_count, stream_count)
        self.stream_count = stream_count
        self._requests = [compiled.create_infer_request() for _ in range(3 * stream_count)]

    def run_batches(
        self, batches: Iterable[IntArray], make_inputs: Callable[[IntArray], list[Any]], output: FloatArray
    ) -> None:
        """A batch is a list of sequence indices. Its result goes to those rows of `output`."""
        running: deque[tuple[Any, IntArray]] = deque()

        def collect_oldest() -> None:
            request, batch = running[0]
            request.wait()
            output[batch] = request.get_output_tensor().data[:, 0]
            running.popleft()

        try:
            for request, batch in zip(cycle(self._requests), batches):
                inputs = make_inputs(batch)
                if len(running) == len(self._requests):
                    collect_oldest()
                running.append((request, batch))
                request.start_async(inputs, share_inputs=True)
            while running:
                collect_oldest()
        finally:
            for request, _ in running:  # After an error or Ctrl-C, leave them idle for the next call.
                with suppress(RuntimeError):
                    request.wait()
