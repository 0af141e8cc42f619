"""Static int8 for the linear layers that run on every token."""

from collections.abc import Mapping, Sequence

import numpy as np

from resift.engines.openvino.ops import GraphOps, Node, make_axes, make_constant, make_graph_inputs
from resift.engines.openvino.runtime import compile_graph, op
from resift.engines.quantization import QuantizationParams, compute_pair_safe_scales
from resift.inputs.sequences import FloatArray, PackedSequences
from resift.models.checkpoint import Checkpoint
from resift.models.loading import Model


class ObserverOps(GraphOps):
    """A float graph that also outputs the ranges of each linear layer's input, for one unpadded sequence."""

    def __init__(self, checkpoint: Checkpoint, max_length: int) -> None:
        super().__init__(checkpoint, max_length, "fp32")
        self.ranges: dict[str, Node] = {}

    def split_linear(self, x: Node, names: Sequence[str], sizes: Sequence[int] | None) -> Sequence[Node]:
        if x.get_output_partial_shape(0)[1].is_dynamic:
            reductions = ((op.reduce_min, x), (op.reduce_max, x), (op.reduce_mean, op.abs(x)))
            self.ranges[names[0]] = op.concat([reduce(y, make_axes(1)) for reduce, y in reductions], 0)
        return super().split_linear(x, names, sizes)


def measure_ranges(model: Model, sequences: PackedSequences) -> dict[str, FloatArray]:
    """For `QuantizationParams.from_ranges`. One thread runs, which fixes the order of the sums."""
    ops = ObserverOps(model.checkpoint, model.max_length)
    model.get_architecture().encode_sequences(ops)
    if not ops.ranges:
        return {}
    run_graph = compile_graph(ops.build_graph(list(ops.ranges.values())))
    results = [
        run_graph(make_graph_inputs(sequences.select_rows(np.array([index])), length, length)).to_tuple()
        for index, length in enumerate(sequences.lengths)
    ]
    per_layer = (np.stack(layer, axis=1) for layer in zip(*results, strict=True))
    return {
        name: np.stack([lowest.min(axis=0), highest.max(axis=0), magnitude.mean(axis=0)])
        for name, (lowest, highest, magnitude) in zip(ops.ranges, per_layer, strict=True)
    }


class Int8Ops(GraphOps):
    """The layers that have `ranges` run in int8."""

    def __init__(
        self, checkpoint: Checkpoint, max_length: int, ranges: Mapping[str, FloatArray], float_precision: str
    ) -> None:
        super().__init__(checkpoint, max_length, float_precision)
        self._ranges = ranges

    def split_linear(self, x: Node, names: Sequence[str], sizes: Sequence[int] | None) -> Sequence[Node]:
        if names[0] not in self._ranges:
            return super().split_linear(x, names, sizes)
        params = QuantizationParams.from_ranges(self._ranges[names[0]])
        limits = map(make_constant, (-params.zero_point, 255 - params.zero_point, 0, 255), strict=True)
        quantized = op.fake_quantize(op.multiply(x, make_constant(1 / params.scales)), *limits, 256)
        outputs = []
        for weight, bias in self.checkpoint.read_linear(names, sizes):
            weight = weight * params.scales
            scales = compute_pair_safe_scales(weight)
            integers = np.rint(weight / scales[:, None])
            dequantized = op.multiply(
                op.convert(make_constant(integers, np.int8), np.float32), make_constant(scales[:, None])
            )
            offsets = make_constant(bias - params.zero_point * integers.sum(axis=1) * scales)
            outputs.append(op.add(op.matmul(quantized, dequantized, False, True), offsets))
        return outputs
