"""Measuring the inputs of linear layers, and how much each layer loses to int8."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from resift.engines.base import EngineConfig
from resift.engines.native.batches import BatchLayout
from resift.engines.native.engine import HiddenStates, NativeEngine
from resift.engines.native.graph import Tensor
from resift.engines.native.ops import TracingOps
from resift.engines.native.rounding import find_principal_components
from resift.engines.native.store import WeightStore
from resift.engines.native.weights import InputTransform
from resift.inputs.sequences import FloatArray, PackedSequences

_OUTPUT = "output"
_SAMPLE_STEP = 4
"""Sensitivities are measured on one in this many pairs: each linear layer costs a run over them."""


class _ObserverOps(TracingOps):
    """Outputs each linear layer's input. It computes in int16, whose weights take half the memory of fp32."""

    def split_linear(self, x: Tensor, names: Sequence[str], sizes: Sequence[int] | None) -> list[Tensor]:
        self.add_output(names[0], x)
        return self.add_linear_layers(x, names, sizes, ("int16",))

    def fit_transform(self, name: str, weights: list[FloatArray]) -> InputTransform:
        return InputTransform.make_identity(weights[0].shape[1], rotated=True)


class _SingleLayerOps(TracingOps):
    """Computes `int8_layer` as the configuration says, and the others in int16. It counts their weights."""

    def __init__(
        self, int8_layer: str | None, weight_counts: dict[str, int], store: WeightStore, config: EngineConfig
    ) -> None:
        super().__init__(store, config)
        self.int8_layer = int8_layer
        self.weight_counts = weight_counts

    def split_linear(self, x: Tensor, names: Sequence[str], sizes: Sequence[int] | None) -> list[Tensor]:
        if names[0] == self.int8_layer:
            return super().split_linear(x, names, sizes)
        outputs = self.add_linear_layers(x, names, sizes, ("int16",))
        self.weight_counts[names[0]] = x.size * sum(y.size for y in outputs)
        return outputs


@dataclass
class _LayerRunner:
    """Runs a model from any layer on, given the states before that layer."""

    engine: NativeEngine
    sequences: PackedSequences

    @cached_property
    def layout(self) -> BatchLayout:
        return self.engine.plan_batches(self.sequences)

    @property
    def layer_count(self) -> int:
        return self.engine.model.get_architecture().num_layers

    def run_layers(
        self,
        start: int,
        stop: int,
        vectors: FloatArray | None,
        create_ops: Callable[[WeightStore, EngineConfig], TracingOps],
    ) -> dict[str, FloatArray]:
        blocks = range(2 * start, 2 * stop)
        function = self.engine.trace_function(
            lambda ops: ops.add_output(_OUTPUT, self.engine.trace_blocks(ops, blocks)), create_ops
        )
        states = None if vectors is None else HiddenStates(vectors, self.layout.locate_tokens())
        return function(self.sequences, self.layout, states)


def measure_statistics(
    engine: NativeEngine, sequences: PackedSequences, with_components: bool
) -> dict[str, FloatArray]:
    """For each linear layer, [rows, inputs]: the mean, the variance, and any principal components."""
    runner = _LayerRunner(engine, sequences)
    statistics = {}
    vectors = None
    for layer in range(runner.layer_count):
        inputs = runner.run_layers(layer, layer + 1, vectors, _ObserverOps)
        vectors = inputs.pop(_OUTPUT)
        for name, x in inputs.items():
            means = x.mean(axis=0)
            x -= means
            variances = np.einsum("tc,tc->c", x, x) / len(x)
            rows = [means, variances]
            if with_components:
                rows.append(find_principal_components(x, (variances + np.median(variances) + 1e-12) ** 0.25))
            statistics[name] = np.vstack(rows)
    return statistics


def measure_sensitivities(engine: NativeEngine, sequences: PackedSequences) -> dict[str, float]:
    """For each linear layer, the squared error of a pooled vector when it alone is int8, per weight.

    The error of a layer's own output would mislead, as attention magnifies that of some queries and keys.
    """
    runner = _LayerRunner(engine, sequences.select_rows(np.arange(0, len(sequences) - 1, _SAMPLE_STEP)))
    stop = runner.layer_count
    expected = runner.run_layers(0, stop, None, partial(_SingleLayerOps, None, {}))[_OUTPUT]
    sensitivities = {}
    vectors = None
    for layer in range(stop):
        weight_counts: dict[str, int] = {}
        outputs = runner.run_layers(layer, layer + 1, vectors, partial(_SingleLayerOps, None, weight_counts))
        for name, weight_count in weight_counts.items():
            actual = runner.run_layers(layer, stop, vectors, partial(_SingleLayerOps, name, {}))[_OUTPUT]
            # A few pairs magnify any error at random, and would dominate a mean.
            sensitivities[name] = float(np.median(np.square(actual - expected).sum(axis=1))) / weight_count
        vectors = outputs[_OUTPUT]
    return sensitivities


def count_template_tokens(sequences: PackedSequences) -> tuple[int, int]:
    """How many tokens all sequences start with, and how many they end with."""
    rows = [row.tolist() for row in np.split(sequences.input_ids, sequences.cu_seqlens[1:-1])]
    leading_count, trailing_count = (
        sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*ordered_rows, strict=False)))
        for ordered_rows in (rows, map(reversed, rows))
    )
    return leading_count, max(trailing_count, 1)
