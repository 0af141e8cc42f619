"""Splitting the sequences of a call into batches, and ordering the tokens within each.

A sequence is `SEGMENT_COUNT` ranges of its batch's tokens. In order: the leading and the middle tokens that
it shares with another sequence, then its own leading, middle and trailing tokens. Leading and trailing tokens
are those that linear layers compute in int16. They fill the first tiles of a batch, and the middle tokens the
rest. With no shared prefix and no int16 tokens, a batch is its sequences end to end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from resift.engines.native.kernels.base import SEGMENT_COUNT, SHARED_SEGMENT_COUNT
from resift.inputs.batching import batch_in_order
from resift.inputs.prefixes import SharedPrefixes, find_shared_prefixes
from resift.inputs.sequences import IntArray, PackedSequences, concatenate_ranges

BATCH_TOKENS = 1024
PREFIX_BATCH_TOKENS = 4096
"""Each batch computes a shared prefix once, so these are larger."""

_LEADING, _MIDDLE, _TRAILING = range(SHARED_SEGMENT_COUNT, SEGMENT_COUNT)


class Batch(NamedTuple):
    rows: range
    """Its sequences."""
    tokens: range
    """Among the computed tokens of the call."""
    segments: IntArray
    """[sequences, SEGMENT_COUNT, 2]: each segment's first token in the batch, and its length."""
    int16_tile_count: int = 0


@dataclass(frozen=True)
class BatchLayout:
    batches: list[Batch]
    token_indices: IntArray | None = None
    """For each computed token, its index in the packed sequences. None if those are the computed tokens."""

    @classmethod
    def from_lengths(cls, lengths: IntArray) -> BatchLayout:
        lengths = _copy_lengths(lengths)
        cu_seqlens = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
        batches = []
        for rows in batch_in_order(lengths, BATCH_TOKENS):
            tokens = range(cu_seqlens[rows.start], cu_seqlens[rows.stop])
            segments = np.zeros((len(rows), SEGMENT_COUNT, 2), np.int32)
            segments[:, _MIDDLE, 0] = cu_seqlens[rows.start : rows.stop] - tokens.start
            segments[:, _MIDDLE, 1] = lengths[rows.start : rows.stop]
            batches.append(Batch(rows, tokens, segments))
        return cls(batches)

    @classmethod
    def from_sequences(
        cls, sequences: PackedSequences, is_causal: bool, int16_token_counts: tuple[int, int], tile_size: int
    ) -> BatchLayout:
        """`int16_token_counts` are the numbers of leading and of trailing tokens."""
        if not len(sequences) or not (is_causal or any(int16_token_counts)):
            return cls.from_lengths(sequences.lengths)
        lengths = _copy_lengths(sequences.lengths)
        sequences = PackedSequences(sequences.input_ids, sequences.token_type_ids, lengths)
        prefixes, all_rows = _split_batches(sequences, is_causal, int16_token_counts[1])

        leading_ends = lengths.clip(max=int16_token_counts[0])
        trailing_starts = np.maximum(lengths - int16_token_counts[1], leading_ends)
        bounds = np.stack(
            [
                np.zeros_like(lengths),
                np.minimum(prefixes.lengths, leading_ends),
                prefixes.lengths,
                np.maximum(prefixes.lengths, leading_ends),
                trailing_starts,
                lengths,
            ],
            axis=1,
        )
        segment_lengths = np.diff(bounds)
        first_indices = bounds[:, :-1] + sequences.cu_seqlens[:-1, None]

        batches: list[Batch] = []
        token_indices = []
        for rows in all_rows:
            segments, int16_tile_count = _place_segments(
                segment_lengths[rows], prefixes.sources[rows] - rows.start, tile_size
            )
            starts, counts = segments[:, _LEADING:].reshape(-1, 2).T
            # The lanes that no segment has repeat a token.
            indices = np.full((starts + counts).max(), first_indices[rows.start, 0], np.int32)
            own_indices = concatenate_ranges(first_indices[rows, _LEADING:].ravel(), counts)
            indices[concatenate_ranges(starts, counts)] = own_indices
            token_indices.append(indices)
            first_token = batches[-1].tokens.stop if batches else 0
            batches.append(
                Batch(rows, range(first_token, first_token + len(indices)), segments, int16_tile_count)
            )
        return cls(batches, np.concatenate(token_indices))

    def get_row_count(self, pooled: bool) -> int:
        """Of an array with a row per computed token or, if `pooled`, per sequence."""
        if not self.batches:
            return 0
        return (self.batches[-1].rows if pooled else self.batches[-1].tokens).stop

    def select_tokens(self, values: IntArray) -> IntArray:
        """From a value per token of the packed sequences to one per computed token."""
        return values if self.token_indices is None else values[self.token_indices]

    def locate_tokens(self) -> IntArray:
        """For each token of the packed sequences, the computed token that has its hidden states."""
        if self.token_indices is None:
            return np.arange(self.get_row_count(pooled=False), dtype=np.int32)
        return np.concatenate(
            [concatenate_ranges(*x.segments.reshape(-1, 2).T) + x.tokens.start for x in self.batches]
        )


def _copy_lengths(lengths: IntArray) -> IntArray:
    """No other thread can change the copy after it is checked."""
    lengths = np.array(lengths, np.int32)
    if lengths.min(initial=1) < 1:
        raise ValueError(f"Every sequence needs a token, got a length of {lengths.min()}.")
    return lengths


def _split_batches(
    sequences: PackedSequences, is_causal: bool, trailing_count: int
) -> tuple[SharedPrefixes, list[range]]:
    """No trailing token is shared, so a token's precision does not depend on its batch."""
    lengths = sequences.lengths
    if not is_causal:
        unshared = SharedPrefixes(sequences, np.arange(len(lengths), dtype=np.int32), np.zeros_like(lengths))
        return unshared.split_batches(BATCH_TOKENS)
    prefixes = find_shared_prefixes(sequences)
    limits = (np.minimum(lengths, lengths[prefixes.sources]) - trailing_count).clip(0)
    limited = SharedPrefixes(sequences, prefixes.sources, np.minimum(prefixes.lengths, limits))
    return limited.split_batches(PREFIX_BATCH_TOKENS)


def _place_segments(lengths: IntArray, sources: IntArray, tile_size: int) -> tuple[IntArray, int]:
    """`Batch.segments` and `Batch.int16_tile_count`, from lengths of [sequences, SEGMENT_COUNT]."""
    starts = np.zeros_like(lengths)
    int16_lengths = lengths[:, [_LEADING, _TRAILING]]
    starts[:, [_LEADING, _TRAILING]] = int16_lengths.cumsum().reshape(-1, 2) - int16_lengths
    int16_tile_count = -(-int(int16_lengths.sum()) // tile_size)
    starts[:, _MIDDLE] = int16_tile_count * tile_size + lengths[:, _MIDDLE].cumsum() - lengths[:, _MIDDLE]
    starts[:, :SHARED_SEGMENT_COUNT] = starts[sources, _LEADING:_TRAILING]
    return np.stack([starts * (lengths > 0), lengths], axis=2, dtype=np.int32), int16_tile_count
