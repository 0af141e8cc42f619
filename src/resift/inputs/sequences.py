"""Token sequences in the form that engines take: end to end, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int32]
FloatArray = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
Indices = NDArray[np.integer]


@dataclass(frozen=True)
class PackedSequences:
    input_ids: IntArray
    token_type_ids: IntArray
    lengths: IntArray

    @classmethod
    def from_lengths(cls, lengths: IntArray) -> PackedSequences:
        """Only the layout, for vectors that do not come from token ids."""
        zeros = np.zeros(lengths.sum(), np.int32)
        return cls(zeros, zeros, lengths)

    @classmethod
    def concatenate(cls, parts: Sequence[PackedSequences]) -> PackedSequences:
        columns = zip(*((part.input_ids, part.token_type_ids, part.lengths) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns, strict=True))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def cu_seqlens(self) -> IntArray:
        """Cumulative lengths: sequence i is `input_ids[cu_seqlens[i]:cu_seqlens[i + 1]]`."""
        return np.cumulative_sum(self.lengths, dtype=np.int32, include_initial=True)

    @cached_property
    def position_ids(self) -> IntArray:
        return concatenate_ranges(np.zeros_like(self.lengths), self.lengths)

    def get_token_indices(self, sequence_indices: Indices) -> IntArray:
        return concatenate_ranges(self.cu_seqlens[sequence_indices], self.lengths[sequence_indices])

    def select_rows(self, sequence_indices: Indices) -> PackedSequences:
        tokens = self.get_token_indices(sequence_indices)
        return PackedSequences(
            self.input_ids[tokens], self.token_type_ids[tokens], self.lengths[sequence_indices]
        )

    def to_padded(self, pad_token_id: int) -> tuple[IntArray, IntArray, BoolArray]:
        """`input_ids`, `token_type_ids` and the attention mask, each [sequences, longest length]."""
        mask = np.arange(self.lengths.max(initial=1)) < self.lengths[:, None]
        input_ids = np.full(mask.shape, pad_token_id, np.int32)
        token_type_ids = np.zeros(mask.shape, np.int32)
        input_ids[mask] = self.input_ids
        token_type_ids[mask] = self.token_type_ids
        return input_ids, token_type_ids, mask


@dataclass(frozen=True)
class Padding:
    """How a model treats its padding token. Every sequence needs a token for the head to read."""

    token_id: int = 0
    is_skipped: bool = False
    """Whether the model is causal, and its head reads the last token that is not `token_id`."""

    def fix_sequence_ends(self, sequences: PackedSequences) -> PackedSequences:
        """Give an empty sequence one padding token and, with `is_skipped`, remove trailing ones."""
        if len(empty_starts := sequences.cu_seqlens[:-1][sequences.lengths == 0]):
            sequences = PackedSequences(
                np.insert(sequences.input_ids, empty_starts, self.token_id),
                np.insert(sequences.token_type_ids, empty_starts, 0),
                sequences.lengths.clip(1),
            )
        if not self.is_skipped:
            return sequences
        starts = sequences.cu_seqlens[:-1]
        lengths = (
            np.maximum.reduceat(sequences.position_ids * (sequences.input_ids != self.token_id), starts) + 1
        )
        tokens = concatenate_ranges(starts, lengths)
        return PackedSequences(sequences.input_ids[tokens], sequences.token_type_ids[tokens], lengths)


DEFAULT_PADDING = Padding()


def concatenate_ranges(starts: IntArray, lengths: IntArray) -> IntArray:
    """The concatenation of each `arange(start, start + length)`."""
    ends = np.cumsum(lengths, dtype=np.int32)
    shifts: IntArray = np.repeat(starts - (ends - lengths), lengths)
    return np.arange(len(shifts), dtype=np.int32) + shifts
