"""The operations as nodes of a graph. Running an architecture on `TracingOps` records it."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from resift.engines.base import EngineConfig
from resift.engines.native.blas import limit_blas_threads
from resift.engines.native.codegen.simd import FloatType
from resift.engines.native.graph import Binding, Node, Operand, Slice, Tensor
from resift.engines.native.kernels.attention import Attention, PooledAttention
from resift.engines.native.kernels.base import Kernel
from resift.engines.native.kernels.elementwise import Elementwise, Norm, Rotary
from resift.engines.native.kernels.head_attention import AttentionType, HeadSettings
from resift.engines.native.kernels.linear import Linear, Quantize, make_layouts
from resift.engines.native.kernels.matmul import DataType
from resift.engines.native.kernels.pooling import MeanPooling, SelectToken
from resift.engines.native.kernels.rows import GatherRows, StoreRows
from resift.engines.native.store import PackedLinear, WeightStore
from resift.engines.native.weights import InputTransform, pack_distance_tables, pack_weights
from resift.errors import ResiftError
from resift.inputs.sequences import FloatArray
from resift.models.ops import Activation, AttentionConfig, IdKind, Ops, Pooling, RotaryConfig


class TracingOps(Ops[Tensor]):
    """Every size is checked here, once, so that a kernel reads and writes only within its buffers."""

    def __init__(self, store: WeightStore, config: EngineConfig) -> None:
        self.nodes: list[Node] = []
        self.row_counts: dict[str, int] = {}
        """For each binding of indices, the rows of the shortest table that it selects from."""
        self.store = store
        self._checkpoint = store.checkpoint
        self._config = config
        self.is_quantized = config.precision == "int8"
        """Whether the next operations run in integers. If not, they run in fp32."""
        self.input_size = 0
        self._rotary_tables: dict[RotaryConfig, list[Tensor]] = {}

    def add_node(self, kernel: Kernel, inputs: Sequence[Operand], size: int, pooled: bool) -> Tensor:
        output = Tensor(size, pooled)
        self.nodes.append(Node(kernel, output, tuple(inputs)))
        return output

    def add_input(self, size: int) -> Tensor:
        """Each token is the row of the array `states` that the array `state_rows` selects."""
        self.input_size = size
        return self.add_node(GatherRows(size), [Binding("states", 0), Binding("state_rows")], size, False)

    def add_output(self, name: str, x: Tensor) -> None:
        self.nodes.append(Node(StoreRows(x.size, x.pooled), Binding(name, x.size, x.pooled), (x,)))

    def embedding(self, name: str, ids: IdKind, offset: int = 0) -> Tensor:
        def read_table() -> NDArray[Any]:
            table = self._checkpoint.read_stored(f"{name}.weight")
            return table if table.dtype.name in get_args(FloatType) else table.astype(np.float32)

        table = self.store.get_or_create(name, read_table)
        self._check_shape(name, table, (len(table), table.shape[-1]))
        return self._gather_rows(table[offset:], ids)

    def split_linear(self, x: Tensor, names: Sequence[str], sizes: Sequence[int] | None) -> list[Tensor]:
        has_int16_tokens = any(self._config.int16_token_counts)
        data_types: tuple[DataType, ...] = ("int8", "int16") if has_int16_tokens else ("int8",)
        if names[0] in self._config.float_layers or (has_int16_tokens and x.pooled):
            data_types = ("int16",)
        return self.add_linear_layers(x, names, sizes, data_types if self.is_quantized else ("fp32",))

    def fit_transform(self, name: str, weights: list[FloatArray]) -> InputTransform:
        return InputTransform.fit_channels(self._config.statistics[name], weights, self._config.rotated)

    def add_linear_layers(
        self, x: Tensor, names: Sequence[str], sizes: Sequence[int] | None, data_types: tuple[DataType, ...]
    ) -> list[Tensor]:
        """`data_types` are those of the kernels' `Layouts`."""

        def pack_layers() -> PackedLinear:
            parts = self._checkpoint.read_linear(names, sizes)
            weights = [weight for weight, _ in parts]
            for weight in weights:
                self._check_shape(names[0], weight, (len(weight), x.size))
            if data_types == ("fp32",):
                return self._pack_linear(parts, InputTransform.make_identity(x.size), data_types)
            return self._pack_linear(parts, self.fit_transform(names[0], weights), data_types)

        key = tuple(names), data_types
        if key not in self.store.linear_layers:
            self.store.linear_layers[key] = pack_layers()
        packed = self.store.linear_layers[key]
        self._check_sizes([x], [packed.input_size])
        outputs = [Tensor(size, x.pooled) for size in packed.output_sizes]
        self._add_linear(x, x.pooled, packed, outputs)
        return outputs

    def layer_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        return self._add_norm_node(x, name, eps, centered=True)

    def rms_norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        return self._add_norm_node(x, name, eps, centered=False)

    def activation(self, x: Tensor, kind: Activation) -> Tensor:
        return self.add_elementwise("gelu_fast" if kind == "gelu" and self.is_quantized else kind, x)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self.add_elementwise("add", x, y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self.add_elementwise("multiply", x, y)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, config: AttentionConfig) -> Tensor:
        self._check_sizes([query, key, value], config.qkv_sizes)
        self._check_sizes([query], [key.size * (config.num_heads // config.num_kv_heads)])
        if config.rotary:
            query, key = (self._rotate(x, config.rotary) for x in (query, key))
        data_type: AttentionType = "int16" if self.is_quantized else "fp32"
        settings = HeadSettings(config.head_size, config.scale, data_type, config.window_bounds)
        tables = [self._get_distance_tables(config, data_type)] if config.relative_positions else []
        kernel = Attention(
            config.num_heads, config.num_kv_heads, settings, tables[0].shape[3] if tables else 0
        )
        return self.add_node(kernel, [query, key, value, *tables], query.size, False)

    def cls_attention(
        self, query: Tensor, x: Tensor, key_name: str, value_name: str, config: AttentionConfig
    ) -> Tensor:
        head_count, head_size = config.num_heads, config.head_size
        self._check_sizes([query], [head_count * head_size])

        def pack_heads() -> list[list[PackedLinear]]:
            key_weight, value_weight, value_bias = self._checkpoint.read_folded_attention(
                key_name, value_name, config
            )
            self._check_shape(key_name, key_weight, (head_count, x.size, head_size))
            self._check_shape(value_name, value_weight, (head_count, head_size, x.size))
            data_type: DataType = "int16" if self.is_quantized else "fp32"
            return [
                [
                    self._pack_linear([head], InputTransform.make_identity(weights.shape[2]), (data_type,))
                    for head in zip(weights, biases, strict=True)
                ]
                for weights, biases in (
                    (key_weight, np.zeros_like(key_weight[..., 0])),
                    (value_weight, value_bias),
                )
            ]

        key_heads, value_heads = self.store.get_or_create((key_name, self.is_quantized), pack_heads)
        queries = self._add_per_head_linear(query, key_heads)
        context = self.add_node(PooledAttention(head_count, x.size), [queries, x], queries.size, True)
        return self._add_per_head_linear(context, value_heads)

    def pool_tokens(self, x: Tensor, pooling: Pooling) -> Tensor:
        kernel = MeanPooling(x.size, False) if pooling == "mean" else SelectToken(x.size, pooling == "last")
        return self.add_node(kernel, [x], x.size, True)

    def softmax_pool(self, x: Tensor, scores: Tensor) -> Tensor:
        self._check_sizes([scores], [1])
        return self.add_node(MeanPooling(x.size, True), [x, scores], x.size, True)

    def _get_distance_tables(self, config: AttentionConfig, data_type: AttentionType) -> FloatArray:
        def pack_tables() -> FloatArray:
            assert config.relative_positions
            rows = config.relative_positions.compute_rows(self.store.max_length)
            queries, keys = self._checkpoint.read_position_projections(config)
            return pack_distance_tables(
                np.stack([keys, queries], 1)[:, :, rows], data_type, self.store.target
            )

        self._limit_rows("position_ids", self.store.max_length)
        return self.store.get_or_create((config, data_type), pack_tables)

    def _limit_rows(self, ids: IdKind, row_count: int) -> None:
        self.row_counts[ids] = min(self.row_counts.get(ids, row_count), row_count)

    def _gather_rows(self, table: NDArray[Any], ids: IdKind) -> Tensor:
        self._limit_rows(ids, len(table))
        operands = np.ascontiguousarray(table), Binding(ids)
        kernel = GatherRows(table.shape[1], cast(FloatType, table.dtype.name))
        return self.add_node(kernel, operands, table.shape[1], False)

    def _rotate(self, x: Tensor, rotary: RotaryConfig) -> Tensor:
        head_size = rotary.head_size
        if rotary not in self._rotary_tables:
            tables = rotary.compute_tables(self.store.max_length)
            self._rotary_tables[rotary] = [self._gather_rows(t, "position_ids") for t in tables]
        cos, sin = self._rotary_tables[rotary]
        self._check_sizes([cos], [head_size // 2 * 2])
        return self.add_node(Rotary(x.size, head_size), [x, cos, sin], x.size, False)

    def add_elementwise(self, step: str, x: Tensor, *others: Tensor) -> Tensor:
        self._check_sizes(others, [x.size] * len(others))
        return self.add_node(Elementwise(x.size, (step,)), [x, *others], x.size, x.pooled)

    def _add_norm_node(self, x: Tensor, name: str, eps: float, centered: bool) -> Tensor:
        weight = self._checkpoint[f"{name}.weight"]
        bias = (
            self._checkpoint[f"{name}.bias"] if f"{name}.bias" in self._checkpoint else np.zeros_like(weight)
        )
        group_size = weight.size if weight.size and x.size % weight.size == 0 and not centered else x.size
        for parameter in (weight, bias):
            self._check_shape(name, parameter, (group_size,))
        return self.add_node(Norm(x.size, group_size, eps, centered), [x, weight, bias], x.size, x.pooled)

    def _add_per_head_linear(self, x: Tensor, heads: list[PackedLinear]) -> Tensor:
        """Each head's slice of `x` has weights of its own."""
        [output_size] = heads[0].output_sizes
        output = Tensor(len(heads) * output_size, x.pooled)
        for head, packed in enumerate(heads):  # In rising order, as each may overrun into the next.
            source = Slice(x, head * x.size // len(heads))
            self._add_linear(source, x.pooled, packed, [Slice(output, head * output_size)])
        return output

    def _pack_linear(
        self,
        parts: list[tuple[FloatArray, FloatArray]],
        transform: InputTransform,
        data_types: tuple[DataType, ...],
    ) -> PackedLinear:
        target = self.store.target
        layouts = make_layouts(len(transform.centers), data_types, target, self._config.short_sums)
        with limit_blas_threads() if transform.rotated else nullcontext():
            weights = [pack_weights(weight, bias, transform, layouts, target) for weight, bias in parts]
        return PackedLinear(
            Quantize(layouts, transform.rotated),
            transform.get_operands(layouts),
            weights,
            [len(bias) for _, bias in parts],
        )

    def _add_linear(
        self, x: Operand, pooled: bool, packed: PackedLinear, outputs: Sequence[Tensor | Slice]
    ) -> None:
        layouts = packed.quantize.layouts
        word_count = max(layout.word_count for layout in layouts)
        quantized = self.add_node(packed.quantize, [x, *packed.quantize_operands], word_count + 1, pooled)
        for weights, size, output in zip(packed.weights, packed.output_sizes, outputs, strict=True):
            self.nodes.append(Node(Linear(layouts, size), output, (quantized, weights)))

    def _check_shape(self, name: str, weight: FloatArray, expected: tuple[int, ...]) -> None:
        if weight.shape != expected:
            raise ResiftError(
                f"The weight {name} of {self._checkpoint.name} has the shape {weight.shape}, but config.json "
                f"implies {expected}. Save or download the model again."
            )

    def _check_sizes(self, tensors: Sequence[Tensor], expected: Sequence[int]) -> None:
        if (sizes := [tensor.size for tensor in tensors]) != list(expected):
            raise ResiftError(
                f"The weights of {self._checkpoint.name} give tensors of {sizes} channels, but config.json "
                f"implies {list(expected)}. Save or download the model again."
            )
