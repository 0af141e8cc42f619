"""Copying one sequence between tiles and a plain [channels, tokens] matrix in scratch memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

from resift.engines.native.codegen.simd import Index, Pointer, Value, Variable
from resift.engines.native.kernels.base import SEGMENT_COUNT, SHARED_SEGMENT_COUNT, Header, WorkItem, round_up


def get_matrix_stride[T: (int, Value)](length: T, tile_size: int) -> T:
    """Words per row: room for whole tiles at both ends, and an odd number of cache lines."""
    return round_up(length + 2 * tile_size, 32) + 16


class SequenceView:
    """The tokens of one sequence, and its lane in pooled tensors."""

    def __init__(self, item: WorkItem, index: Value, min_matrix_length: int = 0) -> None:
        builder = self.builder = item.builder
        self.index = index
        self._segments = builder.to_pointer(item.load_field(Header.SEGMENTS)) + index * (2 * SEGMENT_COUNT)
        ends = list(accumulate(self._segments.load_int32(2 * i + 1) for i in range(SEGMENT_COUNT)))
        self.prefix_length = ends[SHARED_SEGMENT_COUNT - 1]
        """The tokens that another sequence computes."""
        self.length = ends[-1]
        self.stride = get_matrix_stride(self.length.maximum(min_matrix_length), builder.tile_size)
        self._slab_size = item.load_field(Header.SLAB_SIZE)
        # The first row is a margin: `gather` writes up to a tile before each row.
        self._free_scratch = item.scratch + self.stride

    def allocate_matrix(self, row_count: int) -> Pointer:
        """Kernels reserve one row more than they allocate."""
        matrix = self._free_scratch
        self._free_scratch += self.stride * row_count
        return matrix

    def get_pooled_lane(self, tensor: Pointer) -> Pointer:
        """Channel c of this sequence is `c * tile_size` words after the result."""
        return self.get_lane(tensor, self.index)

    def get_lane(self, tensor: Pointer, lane_index: Value) -> Pointer:
        tile_size = self.builder.tile_size
        return tensor + (lane_index // tile_size * self._slab_size + lane_index % tile_size)

    def locate_token(self, position: Index) -> Value:
        """The index in the batch of the token at `position`."""
        token = Variable(self.builder.to_index(0))
        with self._loop_segments(0) as (start, _, first_position):
            token.value = token.value.where(first_position > position, start + position - first_position)
        return token.value

    def gather(self, tensor: Pointer, channel_count: int, matrix: Pointer, skip_prefix: bool = False) -> None:
        """Fill that many rows of `matrix`, each followed by a tile of zeros."""
        builder = self.builder
        tile_size = builder.tile_size
        with self._loop_segments(SHARED_SEGMENT_COUNT * skip_prefix) as (start, stop, first_position):
            first_tile = start // tile_size * tile_size
            # A later segment's first tile overlaps the columns before it, which must stay.
            masked_stop = round_up(start, tile_size).where(first_position > 0, first_tile)
            for first, last, is_masked in ((first_tile, masked_stop, True), (masked_stop, stop, False)):
                with builder.loop(last, tile_size, start=first) as first_token:
                    source = self.get_lane(tensor, first_token)
                    destination = matrix + (first_position + first_token - start)
                    masks = [
                        builder.get_lane_indices(first_token + x) < start.splat() for x in builder.columns
                    ]
                    with builder.loop(channel_count) as channel:
                        row = destination + channel * self.stride
                        for column, mask in zip(builder.columns, masks, strict=True):
                            x = source[channel * tile_size + column]
                            row[column] = row[column].where(mask, x) if is_masked else x
        length = self.length - self.prefix_length * int(skip_prefix)
        with builder.loop(channel_count) as channel:
            for column in builder.columns:
                matrix[channel * self.stride + length + column] = builder.constant(0)

    def scatter(self, matrix: Pointer, channel_count: int, tensor: Pointer) -> None:
        """The inverse of `gather` with `skip_prefix`. It writes no lane that another thread may own."""
        builder = self.builder
        tile_size = builder.tile_size
        lane_count = builder.lane_count
        with self._loop_segments(SHARED_SEGMENT_COUNT) as (start, stop, first_position):
            aligned_start = round_up(start, lane_count).minimum(stop)
            aligned_stop = (stop // lane_count * lane_count).maximum(aligned_start)
            columns = matrix + (first_position - start)
            with builder.loop(aligned_stop, lane_count, start=aligned_start) as token:
                destination = self.get_lane(tensor, token)
                with builder.loop(channel_count) as channel:
                    destination[channel * tile_size] = columns[channel * self.stride + token]
            for first, last in ((start, aligned_start), (aligned_stop, stop)):
                with builder.loop(last, start=first) as token:
                    destination = self.get_lane(tensor, token)
                    with builder.loop(channel_count) as channel:
                        x = columns.broadcast(channel * self.stride + token)
                        destination.store_scalar(channel * tile_size, x)

    @contextmanager
    def _loop_segments(self, first_segment: int) -> Iterator[tuple[Value, Value, Value]]:
        """Each segment's start and stop in the batch, and the number of tokens in those before it."""
        position = Variable(self.builder.to_index(0))
        with self.builder.loop(2 * SEGMENT_COUNT, 2, start=2 * first_segment) as index:
            start, length = (self._segments.load_int32(index + field) for field in range(2))
            yield start, start + length, position.value
            position.value += length

    def clear_rows(self, matrix: Pointer, row_count: int) -> None:
        with self.builder.loop(self.stride * row_count, self.builder.lane_count) as index:
            matrix[index] = self.builder.constant(0)

    def mask_range(self, x: Value, first_token: Value, start: Index, stop: Index, fill: float = 0) -> Value:
        """`x` holds consecutive tokens. Those outside `range(start, stop)` become `fill`."""
        tokens = self.builder.get_lane_indices(first_token)
        lower, upper = (self.builder.to_index(bound).splat() for bound in (start, stop))
        return x.where((tokens > lower - 1) & (tokens < upper), fill)

    def sum_products(self, row: Pointer, weights: Pointer) -> Value:
        """Over the tokens, in every lane of the result. Both rows must be zero after the last token."""
        total = Variable(self.builder.constant(0))
        with self.builder.loop(self.length, self.builder.lane_count) as token:
            total.value += row[token] * weights[token]
        return total.value.reduce(Value.__add__)
