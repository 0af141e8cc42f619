"""The features of the cascade's probes, from the hidden states of an intermediate layer."""

from dataclasses import dataclass

from resift.engines.native.codegen.simd import Pointer, Value, Variable
from resift.engines.native.codegen.targets import Target
from resift.engines.native.kernels.base import SequenceKernel, WorkItem, round_up
from resift.engines.native.kernels.matmul import multiply_block
from resift.engines.native.kernels.sequences import SequenceView, get_matrix_stride

SUMMARY_COUNT = 9
_PASSAGE_PREFIX_LENGTH = 16
_ROW_COUNT = 4
_STATISTIC_ROW_COUNT = 5
"""The per-token rows of `_Matcher`."""


@dataclass(frozen=True)
class ProbeFeatures(SequenceKernel):
    """Operands: the hidden states, and for each sequence the int32 position that follows its query.

    The query is `range(1, end)` and the passage `range(end + 1, length - 1)`. A query token's match is its
    highest cosine with a passage token, or 0 if that is more. The output is `4 * size + SUMMARY_COUNT`
    channels:

    - the first token, the passage's mean, the query's mean, and the query's mean of vector times match;
    - the query's means of the match, its square and its fourth power, of the second highest cosine, of the
      match in the passage's first 16 tokens, and of the mean cosine;
    - the lowest and the highest match, and the passage's mean of each token's highest cosine with the query.
    """

    size: int

    def get_scratch_size(self, target: Target, max_length: int) -> int:
        row_count = 1 + self.size + _STATISTIC_ROW_COUNT + target.tile_size
        return row_count * get_matrix_stride(max_length, target.tile_size)

    def emit(self, item: WorkItem, output: Pointer, operands: list[Pointer]) -> None:
        builder = item.builder
        sequence = SequenceView(item, item.index)
        states = sequence.allocate_matrix(self.size)
        sequence.gather(operands[0], self.size, states)
        matcher = _Matcher(sequence, states, self.size, operands[1].load_int32(item.index))
        summaries = matcher.compute_summaries()

        destination = sequence.get_pooled_lane(output)
        with builder.loop(self.size) as channel:
            row = states + channel * sequence.stride
            weight_rows = matcher.passage_weights, matcher.query_weights, matcher.match_weights
            vectors = [row.broadcast(0), *(sequence.sum_products(row, weights) for weights in weight_rows)]
            for number, value in enumerate(vectors):
                destination.store_scalar((channel + number * self.size) * builder.tile_size, value)
        for number, value in enumerate(summaries):
            destination.store_scalar((4 * self.size + number) * builder.tile_size, value)


class _Matcher:
    """Emits the cosines between query and passage tokens. Each attribute is a row with a value per token."""

    def __init__(self, sequence: SequenceView, states: Pointer, size: int, query_end: Value) -> None:
        builder = sequence.builder
        self._sequence, self._states, self._size = sequence, states, size
        self._query_end = query_end.maximum(0).minimum(sequence.length)
        self._passage = self._query_end + 1, sequence.length - 1
        self._inverse_norms = sequence.allocate_matrix(1)
        self._passage_matches = sequence.allocate_matrix(1)
        self.query_weights = sequence.allocate_matrix(1)
        self.passage_weights = sequence.allocate_matrix(1)
        self.match_weights = sequence.allocate_matrix(1)
        self._cosines = sequence.allocate_matrix(builder.tile_size)

        sequence.clear_rows(self._inverse_norms, _STATISTIC_ROW_COUNT)
        with builder.loop(round_up(sequence.length, builder.tile_size), builder.lane_count) as token:
            squares = Variable(builder.constant(0))
            with builder.loop(size) as channel:
                x = states[channel * sequence.stride + token]
                squares.value += x * x
            self._inverse_norms[token] = (squares.value.sqrt() + 1e-12).reciprocal()
            for weights, (start, stop) in (
                (self.query_weights, (1, self._query_end)),
                (self.passage_weights, self._passage),
            ):
                weight = (stop - start).maximum(1).to_float().reciprocal()
                weights[token] = sequence.mask_range(weight, token, start, stop)

    def compute_summaries(self) -> list[Value]:
        sequence, builder = self._sequence, self._sequence.builder
        means = [Variable(builder.constant(0)) for _ in range(SUMMARY_COUNT - 3)]
        lowest, highest = Variable(builder.constant(1)), Variable(builder.constant(0))
        with builder.loop(self._query_end, builder.tile_size) as first_query:
            self._compute_cosines(first_query)
            for column in builder.columns:
                query = first_query + column
                match, *others = self._scan_passage(column)
                square = match * match
                for mean, value in zip(means, (match, square, square * square, *others), strict=True):
                    mean.value += value * self.query_weights[query]
                self.match_weights[query] = match * self.query_weights[query]
                lowest.value = lowest.value.minimum(sequence.mask_range(match, query, 1, self._query_end, 1))
                highest.value = highest.value.maximum(match)
        return [
            *(mean.value.reduce(Value.__add__) for mean in means),
            lowest.value.reduce(Value.minimum),
            highest.value.reduce(Value.maximum),
            sequence.sum_products(self._passage_matches, self.passage_weights),
        ]

    def _compute_cosines(self, first_query: Value) -> None:
        """[passage tokens, tile_size], with 0 in lanes that are not query tokens."""
        sequence, builder = self._sequence, self._sequence.builder
        factors = [
            sequence.mask_range(self._inverse_norms[query], query, 1, self._query_end)
            for query in (first_query + column for column in builder.columns)
        ]
        with builder.loop(self._passage[1], _ROW_COUNT, start=self._passage[0]) as first_token:
            block = multiply_block(
                builder,
                "fp32",
                [builder.constant(0)] * _ROW_COUNT,
                (0, self._size),
                lambda channel, column: self._states[channel * sequence.stride + first_query + column],
                lambda channel, row: self._states.broadcast(channel * sequence.stride + first_token + row),
            )
            for row, products in enumerate(block):
                token = first_token + row
                for column, product, factor in zip(builder.columns, products, factors, strict=True):
                    cosine = product * factor * self._inverse_norms.broadcast(token)
                    self._cosines[token * builder.tile_size + column] = cosine

    def _scan_passage(self, column: int) -> list[Value]:
        """For one vector of query tokens: the match, the second highest, the prefix's match and the mean."""
        builder = self._sequence.builder
        match, second, prefix_match, mean = (Variable(builder.constant(0)) for _ in range(4))
        with builder.loop(self._passage[1], start=self._passage[0]) as token:
            cosine = self._cosines[token * builder.tile_size + column]
            second.value = second.value.maximum(cosine.minimum(match.value))
            match.value = match.value.maximum(cosine)
            prefix_match.value = match.value.where(
                token < self._passage[0] + _PASSAGE_PREFIX_LENGTH, prefix_match.value
            )
            mean.value += cosine * self.passage_weights.broadcast(token)
            best = self._passage_matches.broadcast(token).maximum(cosine.reduce(Value.maximum))
            self._passage_matches.store_scalar(token, best)
        return [match.value, second.value, prefix_match.value, mean.value]
