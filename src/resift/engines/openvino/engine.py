"""Running a model's OpenVINO graphs."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterable
from typing import ClassVar
from weakref import WeakSet

import numpy as np

from resift.engines.base import EncoderOutputs, Engine, EngineConfig
from resift.engines.openvino.int8 import Int8Ops
from resift.engines.openvino.ops import GraphOps, make_graph_inputs
from resift.engines.openvino.runtime import StreamPool, compile_graph, get_core, op, ov
from resift.engines.prefix_batching import batch_by_prefix, find_prefixes_to_share
from resift.inputs.scheduler import BATCH_TOKENS, BatchScheduler, get_padded_lengths
from resift.inputs.sequences import FloatArray, IntArray, PackedSequences
from resift.models.loading import Model

_BLOCK_ROW_COUNT = 32
"""The head and the merger run on blocks of this size, because OpenVINO keeps a megabyte for each shape."""


class OpenVinoEngine(Engine):
    def __init__(self, model: Model, config: EngineConfig, thread_count: int) -> None:
        self.model = model
        self.preferred_pair_count = 256 * thread_count
        self._compile_model = functools.partial(_CompiledModel, model, config, thread_count)
        self._compiled = self._compile_model()

    def run_encoder(self, sequences: PackedSequences) -> EncoderOutputs:
        compiled = self._get_compiled_model()
        with compiled.lock:
            pooled = compiled.encode_sequences(sequences)
            padded = np.pad(pooled, ((0, -len(pooled) % _BLOCK_ROW_COUNT), (0, 0)))
            outputs = [
                compiled.head(block)[0] for block in padded.reshape(-1, _BLOCK_ROW_COUNT, pooled.shape[1])
            ]
        return EncoderOutputs(np.concatenate(outputs)[: len(pooled)], pooled)

    def run_merger(self, pooled: FloatArray, window_counts: IntArray) -> FloatArray:
        compiled = self._get_compiled_model()
        padding = (0, -len(window_counts) % _BLOCK_ROW_COUNT)
        blocks = np.pad(window_counts, padding, constant_values=1).reshape(-1, _BLOCK_ROW_COUNT)
        outputs = []
        for counts, vectors in zip(blocks, np.split(pooled, blocks.sum(axis=1).cumsum()[:-1]), strict=True):
            length = 1 << int(counts.max() - 1).bit_length()
            inputs = make_graph_inputs(
                PackedSequences.from_lengths(counts), length, _BLOCK_ROW_COUNT * length
            )
            vectors = np.resize(vectors, (1, _BLOCK_ROW_COUNT * length, pooled.shape[1]))
            with compiled.lock:
                outputs.append(compiled.merger([*inputs, vectors])[0][:, 0])
        return np.concatenate(outputs)[: len(window_counts)]

    def _get_compiled_model(self) -> _CompiledModel:
        if self._compiled.process_id != os.getpid():
            self._compiled = self._compile_model()
        return self._compiled


class _CompiledModel:
    """The compiled graphs own threads, so they serve only the process that made them."""

    instances: ClassVar[WeakSet[_CompiledModel]] = WeakSet()

    def __init__(self, model: Model, config: EngineConfig, thread_count: int) -> None:
        self.process_id = os.getpid()
        self.lock = threading.Lock()
        architecture = self._architecture = model.get_architecture()
        self._thread_count = thread_count
        self._scheduler = BatchScheduler(architecture.hidden_size, config.mixes_lengths)
        ranges = {name: value for name, value in config.statistics.items() if name not in config.float_layers}
        precision = config.float_precision if config.precision == "int8" else config.precision
        ops = Int8Ops(model.checkpoint, model.max_length, ranges, precision)
        encoder = ops.build_graph([architecture.encode_sequences(ops)])
        self._create_streams = functools.partial(StreamPool, encoder, precision, thread_count)
        self._stream_per_thread = self._create_streams(thread_count)
        self._small_call_count = 0

        # The head is a separate graph so that it stays in fp32: bf16 logits would tie.
        pooled = op.parameter([-1, architecture.hidden_size], np.float32)
        head_ops = GraphOps(model.checkpoint, model.max_length)
        self.head = compile_graph(ov.Model([architecture.head(head_ops, pooled)], [pooled]))
        if model.merger:
            merger_ops = GraphOps(model.checkpoint, model.max_length)
            vectors = op.parameter([1, -1, architecture.hidden_size], np.float32)
            self.merger = compile_graph(
                merger_ops.build_graph([model.merge_windows(merger_ops, vectors)], vectors)
            )
        self.instances.add(self)

    @functools.cached_property
    def _single_stream(self) -> StreamPool:
        return self._create_streams(1)

    def encode_sequences(self, sequences: PackedSequences) -> FloatArray:
        streams = self._stream_per_thread
        if self._scheduler.prefers_single_stream(sequences.lengths, self._thread_count):
            self._small_call_count += 1
            if self._small_call_count > 1:  # A process that makes one call would lose by compiling again.
                streams = self._single_stream
        pooled = np.full((len(sequences), self._scheduler.hidden_size), np.nan, np.float32)
        batches = self._make_batches(sequences, streams.stream_count)
        streams.run_batches(batches, lambda batch: self._make_inputs(sequences.select_rows(batch)), pooled)
        return pooled

    def _make_batches(self, sequences: PackedSequences, stream_count: int) -> Iterable[IntArray]:
        if prefixes := find_prefixes_to_share(self._architecture, sequences):
            length_classes = None if self._scheduler.mixes_lengths else get_padded_lengths(sequences.lengths)
            return batch_by_prefix(prefixes, BATCH_TOKENS, stream_count, length_classes)
        return self._scheduler.make_batches(sequences.lengths, stream_count)

    def _make_inputs(self, batch: PackedSequences) -> list[IntArray]:
        return make_graph_inputs(batch, prefixes=find_prefixes_to_share(self._architecture, batch))


def _leak_inherited_graphs() -> None:
    """A forked child lacks its parent's threads, and would crash if it freed the objects that own them."""
    for owner in (*_CompiledModel.instances, get_core()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    get_core.cache_clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leak_inherited_graphs)
