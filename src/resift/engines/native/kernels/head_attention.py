"""Attention of one head over one sequence, with queries in the lanes.

In int16, each token's query, key and value has a scale of its own. So under causal attention a result depends
on no later token, and a shared prefix changes no bit. The limits keep every int32 sum from overflowing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple

from resift.engines.native.codegen.simd import Builder, Index, Pointer, Value
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import round_up
from resift.engines.native.kernels.functions import LOG2_E, ROUNDING_BIAS, compute_exp2, estimate_log2
from resift.engines.native.kernels.matmul import (
    VALUES_PER_WORD,
    BlockSum,
    multiply_block,
    multiply_operands,
    pack_word,
)
from resift.engines.native.kernels.sequences import SequenceView, get_matrix_stride

AttentionType = Literal["int16", "fp32"]

_MASKED_SCORE = -1e30
_PROBABILITY_BITS = 14
"""The largest unnormalized probability of a query is 2 to this power."""
_VALUE_LIMIT = 960
"""With a margin under 1024 for the error of `estimate_log2`."""
_CHUNK_WORD_COUNT = 64
"""Of keys that are summed in int32: 128 keys * 2**14 * 1023 is under 2**31."""
_TOKEN_ROW_COUNT = 4
"""The scratch rows with one value per token."""


def get_padded_head_size(head_size: int, target: Target) -> int:
    return round_up(head_size, _get_row_count(target))


def get_magnitude_limit(head_size: int) -> int:
    """Of a query's or a key's int16 values."""
    return min(math.isqrt((2**31 - 1) // head_size), 2**15 - 1) - 1


def get_scratch_size(target: Target, length: int, head_size: int, matrix_count: int) -> int:
    """A margin, the matrices, the per-token rows and the scores."""
    matrix_rows = matrix_count * get_padded_head_size(head_size, target)
    row_count = 1 + matrix_rows + _TOKEN_ROW_COUNT + target.tile_size
    return row_count * get_matrix_stride(length, target.tile_size)


def _get_row_count(target: Target) -> int:
    """Keys, or value channels, per block of a product. A power of two divides the usual head sizes."""
    return 1 << (target.block_row_count.bit_length() - 1)


class DistanceTable(NamedTuple):
    """A vector per distance from key to query, packed like the keys. Distance 0 is the middle column."""

    words: Pointer
    stride: int
    scale: Value

    def load_vector(self, word: Value, first_distance: Value) -> Value:
        return self.words[word * self.stride + first_distance + self.stride // 2]


@dataclass(frozen=True)
class HeadSettings:
    head_size: int
    scale: float
    data_type: AttentionType
    window_bounds: tuple[int | None, int | None] = (None, None)
    """How many keys a query sees before and after itself. None is all."""


class HeadAttention:
    """Emits softmax(Q Kᵀ * scale) V on [head_size, tokens] matrices.

    The keys and values start with the sequence's shared prefix, and the queries follow it.
    """

    def __init__(self, sequence: SequenceView, settings: HeadSettings) -> None:
        self.sequence = sequence
        self.builder: Builder = sequence.builder
        self.settings = settings
        self.is_quantized = settings.data_type == "int16"
        self.padded_size = get_padded_head_size(settings.head_size, self.builder.target)
        self.row_count = _get_row_count(self.builder.target)
        self.query_scales, self.key_scales, self.key_biases, self.value_factors = (
            sequence.allocate_matrix(1) for _ in range(_TOKEN_ROW_COUNT)
        )
        self.scores = sequence.allocate_matrix(self.builder.tile_size)

    def allocate_matrix(self) -> Pointer:
        head_size = self.settings.head_size
        matrix = self.sequence.allocate_matrix(self.padded_size)
        self.sequence.clear_rows(matrix + self.sequence.stride * head_size, self.padded_size - head_size)
        return matrix

    def set_keys(self, keys: Pointer, values: Pointer) -> None:
        """In int16, this packs them in place."""
        builder = self.builder
        sequence = self.sequence
        self.keys = keys
        self.values = values
        if self.is_quantized:
            self._pack_channels(keys, self.key_scales, sequence.length)
            self._pack_values()
        with builder.loop(sequence.length, builder.lane_count) as key:
            bias = self.key_biases[key] if self.is_quantized else builder.constant(0)
            self.key_biases[key] = sequence.mask_range(bias, key, 0, sequence.length, _MASKED_SCORE)

    def attend(
        self,
        queries: Pointer,
        query_count: Index,
        position_tables: tuple[DistanceTable, DistanceTable] | None = None,
    ) -> None:
        """The result replaces the queries. `position_tables` are DeBERTa's position keys and queries."""
        builder = self.builder
        if self.is_quantized:
            self._pack_channels(queries, self.query_scales, query_count)
        with builder.loop(query_count, builder.tile_size) as first_query:
            key_range = self._find_key_range(first_query + self.sequence.prefix_length)
            highest = self._compute_scores(queries, first_query, key_range, position_tables)
            totals = self._compute_probabilities(highest, key_range)
            self._weigh_values([total.reciprocal() for total in totals], queries + first_query, key_range)

    def _find_key_range(self, first_position: Value) -> tuple[Value, Value]:
        """The keys that a tile of queries can see, widened to whole blocks."""
        before, after = self.settings.window_bounds
        start = self.builder.to_index(0)
        stop = self.sequence.length
        if before is not None:
            start = (first_position - before).maximum(0) // self.row_count * self.row_count
        if after is not None:
            stop = stop.minimum(first_position + (self.builder.tile_size + after))
        return start, round_up(stop, self.row_count)

    def _compute_scores(
        self,
        queries: Pointer,
        first_query: Value,
        key_range: tuple[Value, Value],
        position_tables: tuple[DistanceTable, DistanceTable] | None,
    ) -> list[Value]:
        """Write `scores` as [keys, tile_size], in base 2. Return each query's highest."""
        builder = self.builder
        before, after = self.settings.window_bounds
        highest = builder.make_variables(_MASKED_SCORE)
        with builder.loop(key_range[1], self.row_count, start=key_range[0]) as first_key:
            block = self._multiply_keys(queries, first_query, first_key, position_tables)
            distances = builder.get_lane_indices(first_query + self.sequence.prefix_length - first_key)
            for row, products in enumerate(block):
                for column, dot_product, maximum in zip(builder.columns, products, highest, strict=True):
                    score = dot_product + self.key_biases.broadcast(first_key + row)
                    if before is not None:
                        score = score.where(distances < before + 1 + row - column, _MASKED_SCORE)
                    if after is not None:
                        score = score.where(distances > row - column - after - 1, _MASKED_SCORE)
                    self.scores[(first_key + row) * builder.tile_size + column] = score
                    maximum.value = maximum.value.maximum(score)
        return [maximum.value for maximum in highest]

    def _multiply_keys(
        self,
        queries: Pointer,
        first_query: Value,
        first_key: Value,
        position_tables: tuple[DistanceTable, DistanceTable] | None,
    ) -> list[list[Value]]:
        """[keys][columns]: the scaled dot products of a tile of queries with a block of keys."""
        builder = self.builder
        stride = self.sequence.stride
        data_type = self.settings.data_type
        initial = [builder.constant(0)] * self.row_count
        words = 0, self.padded_size // VALUES_PER_WORD[data_type]
        one = builder.constant(1)

        def load_query(word: Value, column: int) -> Value:
            return queries[word * stride + first_query + column]

        def load_key(word: Value, row: int) -> Value:
            return self.keys.broadcast(word * stride + first_key + row)

        def multiply_positions(
            table: DistanceTable, load_content: Callable[[Value, int, int], Value]
        ) -> list[list[Value]]:
            def load_operands(word: Value) -> Iterator[tuple[Value, Value]]:
                for row, column in product(range(self.row_count), builder.columns):
                    position = table.load_vector(word, first_query - first_key + (column - row))
                    yield load_content(word, row, column), position

            return multiply_operands(builder, data_type, initial, words, load_operands, unroll_count=2)

        block = multiply_block(builder, data_type, initial, words, load_query, load_key, unroll_count=2)
        if position_tables:
            key_table, query_table = position_tables
            query_terms = multiply_positions(key_table, lambda word, _, column: load_query(word, column))
            key_terms = multiply_positions(query_table, lambda word, row, _: load_key(word, row))
        for row, (vector, column) in product(range(self.row_count), enumerate(builder.columns)):
            query_scale = self.query_scales[first_query + column] if self.is_quantized else one
            key_scale = self.key_scales.broadcast(first_key + row) if self.is_quantized else one
            scale = self.settings.scale * LOG2_E
            total = block[row][vector] * key_scale
            if position_tables:
                total += query_terms[row][vector] * key_table.scale
            total *= query_scale * scale
            if position_tables:
                total += key_terms[row][vector] * (key_scale * query_table.scale * scale)
            block[row][vector] = total
        return block

    def _compute_probabilities(self, highest: list[Value], key_range: tuple[Value, Value]) -> list[Value]:
        """Replace `scores` by packed, unnormalized probabilities. Return each query's sum of them."""
        builder = self.builder
        part_count = VALUES_PER_WORD[self.settings.data_type]
        degree = 3 if self.is_quantized else 5
        totals = builder.make_variables(0)
        with builder.loop(key_range[1] // part_count, start=key_range[0] // part_count) as word:
            keys = [word * part_count + part for part in range(part_count)]
            for column, maximum, total in zip(builder.columns, highest, totals, strict=True):
                scores = [self.scores[key * builder.tile_size + column] - maximum for key in keys]
                parts = [compute_exp2(score, degree, _PROBABILITY_BITS) for score in scores]
                packed = pack_word(parts) if self.is_quantized else parts[0]
                self.scores[word * builder.tile_size + column] = packed
                for key, part in zip(keys, parts, strict=True):
                    total.value += part * self.value_factors.broadcast(key) if self.is_quantized else part
        return [total.value for total in totals]

    def _weigh_values(self, factors: list[Value], output: Pointer, key_range: tuple[Value, Value]) -> None:
        builder = self.builder
        stride = self.sequence.stride
        data_type = self.settings.data_type
        start, stop = (key // VALUES_PER_WORD[data_type] for key in key_range)
        with builder.loop(self.padded_size, self.row_count) as first_channel:
            sums = BlockSum(builder, data_type, self.row_count)
            # Chunks start at fixed keys, so that a sum's rounding does not depend on its query's lane.
            first_chunk = start // _CHUNK_WORD_COUNT * _CHUNK_WORD_COUNT
            with builder.loop(stop, _CHUNK_WORD_COUNT, start=first_chunk) as first_word:
                block = multiply_block(
                    builder,
                    data_type,
                    [builder.constant(0)] * self.row_count,
                    (first_word.maximum(start), stop.minimum(first_word + _CHUNK_WORD_COUNT)),
                    lambda word, column: self.scores[word * builder.tile_size + column],
                    lambda word, row: self.values.broadcast((first_channel + row) * stride + word),
                    unroll_count=2,
                )
                sums.add_block(block)
            for row, (vector, column) in product(range(self.row_count), enumerate(builder.columns)):
                output[(first_channel + row) * stride + column] = (
                    sums.get_total(row, vector) * factors[vector]
                )

    def _find_peaks(self, matrix: Pointer, first_token: Value) -> list[Value]:
        """The largest magnitude of each token of a tile."""
        builder = self.builder
        peaks = builder.make_variables(1e-15)
        with builder.loop(self.padded_size, 2) as channel:
            for column, peak in zip(builder.columns, peaks, strict=True):
                for row in (channel, channel + 1):
                    x = matrix[row * self.sequence.stride + first_token + column]
                    peak.value = peak.value.max_magnitude(x)
        return [peak.value for peak in peaks]

    def _pack_channels(self, matrix: Pointer, scales: Pointer, token_count: Index) -> None:
        """In place, to [head_size / 2, tokens] words that pair adjacent channels."""
        builder = self.builder
        stride = self.sequence.stride
        with builder.loop(token_count, builder.tile_size) as first_token:
            tokens = [first_token + column for column in builder.columns]
            for token, peak in zip(tokens, self._find_peaks(matrix, first_token), strict=True):
                scales[token] = peak * (1 / get_magnitude_limit(self.settings.head_size))
            factors = [scales[token].reciprocal() for token in tokens]
            with builder.loop(self.padded_size // 2) as word:
                for token, factor in zip(tokens, factors, strict=True):
                    parts = [matrix[(word * 2 + part) * stride + token] * factor for part in range(2)]
                    matrix[word * stride + token] = pack_word(parts)

    def _pack_values(self) -> None:
        """In place, to [head_size, tokens / 2] words that pair adjacent tokens.

        A value's scale goes into its probability, as a bias of the score. `value_factors` takes it out again
        for the sum of the probabilities.
        """
        builder = self.builder
        sequence = self.sequence
        with builder.loop(sequence.length, builder.tile_size) as first_token:
            tokens = [first_token + column for column in builder.columns]
            for token, peak in zip(tokens, self._find_peaks(self.values, first_token), strict=True):
                self.key_biases[token] = estimate_log2(peak * (1 / _VALUE_LIMIT))
                factor = compute_exp2(self.key_biases[token] * -1)
                self.value_factors[token] = sequence.mask_range(factor, token, 0, sequence.length)
            factors = [self.value_factors[token] for token in tokens]
            with builder.loop(self.padded_size) as channel:
                row = self.values + channel * sequence.stride
                for token, factor in zip(tokens, factors, strict=True):
                    row.store_int16(token // 2, (row[token] * factor + ROUNDING_BIAS).bitcast())
