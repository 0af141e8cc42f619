"""Running a model on the generated kernels: whole, or a range of blocks at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from resift.engines.base import EncoderOutputs, Engine, EngineConfig
from resift.engines.native.batches import BatchLayout
from resift.engines.native.codegen.targets import Target
from resift.engines.native.graph import Binding, Tensor
from resift.engines.native.kernels.features import SUMMARY_COUNT, ProbeFeatures
from resift.engines.native.ops import TracingOps
from resift.engines.native.program import Program
from resift.engines.native.runtime import Runner
from resift.engines.native.store import WeightStore
from resift.engines.native.weight_cache import cache_linear_layers
from resift.errors import ResiftError
from resift.inputs.sequences import FloatArray, IntArray, PackedSequences
from resift.models.loading import Model
from resift.models.options import MAX_WINDOWS


class HiddenStates(NamedTuple):
    """Token i has the vector `vectors[rows[i]]`, so that dropping sequences copies no vectors."""

    vectors: FloatArray
    rows: IntArray


class TracedFunction:
    """A compiled program with checked inputs. Calling it returns an array for each of its outputs."""

    def __init__(self, ops: TracingOps, runner: Runner) -> None:
        self._program = Program(ops.nodes, ops.store.target)
        self._runner = runner
        self._model_name = ops.store.checkpoint.name
        self._row_counts = ops.row_counts
        self._hidden_size = ops.input_size

    def __call__(
        self,
        sequences: PackedSequences,
        layout: BatchLayout,
        states: HiddenStates | None = None,
        **inputs: IntArray,
    ) -> dict[str, FloatArray]:
        """An output that is not pooled has a row per computed token of `layout`."""
        arrays: dict[str, Any] = inputs | {
            name: layout.select_tokens(getattr(sequences, name)) for name in self._row_counts
        }
        row_counts = dict(self._row_counts)
        if self._hidden_size:
            if states is None or states.vectors.shape[1:] != (self._hidden_size,):
                raise ValueError(f"states must be vectors of size {self._hidden_size}.")
            arrays |= {"states": states.vectors, "state_rows": layout.select_tokens(states.rows)}
            row_counts["state_rows"] = len(states.vectors)
        for name, row_count in row_counts.items():
            # A copy, which no other thread can change after the check.
            indices = arrays[name] = np.array(arrays[name], np.int32)
            if (invalid := indices[(indices < 0) | (indices >= row_count)]).size:
                raise ResiftError(
                    f"{name} holds {invalid[0]}, but {self._model_name} has {row_count} rows for it. "
                    "Check that config.json and the tokenizer belong to these weights."
                )
        outputs = {
            binding.name: np.empty((layout.get_row_count(binding.pooled), binding.row_size), np.float32)
            for binding in self._program.outputs
        }
        self._runner.run_program(self._program, arrays | outputs, layout)
        return outputs


class NativeEngine(Engine):
    def __init__(self, model: Model, config: EngineConfig, thread_count: int, target: Target) -> None:
        self.model = model
        self.preferred_pair_count = 256 * thread_count
        self._architecture = model.get_architecture()
        self._config = config
        self._store = WeightStore(model.checkpoint, target, max(model.max_length, MAX_WINDOWS))
        self._runner = Runner(thread_count)
        self._functions: dict[range, TracedFunction] = {}
        self._all_blocks = range(2 * self._architecture.num_layers)

    def compile_functions(self, cache_weights: bool = False) -> Self:
        """Pack the weights and load the kernels now, and not in the first call."""
        is_cached = cache_weights and self._config.precision == "int8"
        with cache_linear_layers(self._store, self._config) if is_cached else nullcontext():
            self._get_function(self._all_blocks)
        return self

    @cached_property
    def _merger(self) -> TracedFunction:
        return self.trace_function(self._trace_merger, TracingOps)

    def plan_batches(self, sequences: PackedSequences) -> BatchLayout:
        return BatchLayout.from_sequences(
            sequences,
            self._architecture.is_causal,
            self._config.int16_token_counts,
            self._store.target.tile_size,
        )

    def run_encoder(self, sequences: PackedSequences) -> EncoderOutputs:
        results = self._get_function(self._all_blocks)(sequences, self.plan_batches(sequences))
        return EncoderOutputs(results["outputs"], results.get("pooled"))

    def run_merger(self, pooled: FloatArray, window_counts: IntArray) -> FloatArray:
        states = HiddenStates(pooled, np.arange(len(pooled), dtype=np.int32))
        layout = BatchLayout.from_lengths(window_counts)
        return self._merger(PackedSequences.from_lengths(window_counts), layout, states)["outputs"]

    def run_blocks(
        self, sequences: PackedSequences, query_ends: IntArray, states: HiddenStates | None, blocks: range
    ) -> tuple[HiddenStates, FloatArray]:
        """Run blocks before the last layer. Return the new states, and each sequence's probe features.

        `states` is None for the first block. The features are those of `ProbeFeatures`, then the log length.
        """
        layout = self.plan_batches(sequences)
        results = self._get_function(blocks)(
            sequences, layout, states, query_ends=query_ends.astype(np.int32)
        )
        new_states = HiddenStates(results["new_states"], layout.locate_tokens())
        log_lengths = np.log(sequences.lengths[:, None])
        return new_states, np.hstack([results["features"], log_lengths], dtype=np.float32)

    def run_final_blocks(
        self, sequences: PackedSequences, states: HiddenStates, first_block: int
    ) -> FloatArray:
        """The logit of each sequence."""
        function = self._get_function(range(first_block, self._all_blocks.stop))
        return self.model.outputs_to_logits(
            function(sequences, self.plan_batches(sequences), states)["outputs"]
        )

    def trace_function[T: TracingOps](
        self, trace: Callable[[T], object], create_ops: Callable[[WeightStore, EngineConfig], T]
    ) -> TracedFunction:
        ops = create_ops(self._store, self._config)
        trace(ops)
        return TracedFunction(ops, self._runner)

    def trace_blocks(self, ops: TracingOps, blocks: range) -> Tensor:
        """From token ids or, after the first block, from `HiddenStates`."""
        architecture = self._architecture
        x = ops.add_input(architecture.hidden_size) if blocks.start else architecture.embed_tokens(ops)
        return architecture.run_blocks(ops, x, blocks)

    def _get_function(self, blocks: range) -> TracedFunction:
        if blocks not in self._functions:
            self._functions[blocks] = self.trace_function(partial(self._trace_outputs, blocks), TracingOps)
        return self._functions[blocks]

    def _trace_outputs(self, blocks: range, ops: TracingOps) -> None:
        x = self.trace_blocks(ops, blocks)
        if blocks.stop < self._all_blocks.stop:
            ops.add_output("new_states", x)
            operands = x, Binding("query_ends", pooled=True)
            ops.add_output(
                "features", ops.add_node(ProbeFeatures(x.size), operands, 4 * x.size + SUMMARY_COUNT, True)
            )
            return
        if self.model.merger:
            ops.add_output("pooled", x)
        ops.is_quantized = False  # The head runs in fp32 on every engine.
        ops.add_output("outputs", self._architecture.head(ops, x))

    def _trace_merger(self, ops: TracingOps) -> None:
        ops.is_quantized = False
        ops.add_output(
            "outputs", self.model.merge_windows(ops, ops.add_input(self._architecture.hidden_size))
        )
