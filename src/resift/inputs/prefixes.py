"""Token prefixes that sequences share. Under causal attention, their hidden states are equal too."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from resift.inputs.sequences import IntArray, PackedSequences, concatenate_ranges


@dataclass(frozen=True)
class SharedPrefixes:
    """Sequence i starts with the first `lengths[i]` tokens of sequence `sources[i]`, which computes them.

    A source comes before the sequences that use it, and has a prefix length of 0 itself.
    """

    sequences: PackedSequences
    sources: IntArray
    lengths: IntArray

    @cached_property
    def own_lengths(self) -> IntArray:
        """For each sequence, the number of tokens after its shared prefix."""
        return self.sequences.lengths - self.lengths

    @cached_property
    def distinct_tokens(self) -> IntArray:
        """The indices of the tokens that must be computed."""
        return concatenate_ranges(self.sequences.cu_seqlens[:-1] + self.lengths, self.own_lengths)

    @cached_property
    def inverse(self) -> IntArray:
        """For each token, the index in `distinct_tokens` of the token that has its hidden states."""
        own_starts = np.cumsum(self.own_lengths, dtype=np.int32) - self.own_lengths
        return concatenate_ranges(
            np.stack([own_starts[self.sources], own_starts], axis=1).ravel(),
            np.stack([self.lengths, self.own_lengths], axis=1).ravel(),
        )

    def split_batches(self, max_tokens: int) -> tuple[SharedPrefixes, list[range]]:
        """Consecutive sequences with at most `max_tokens` distinct tokens, or one sequence.

        In the returned prefixes, each source is in the batch of the sequences that use it.
        """
        sources = self.sources.copy()
        lengths = self.lengths.copy()
        starts: list[int] = []
        token_count = max_tokens
        for index, total_length in enumerate(self.sequences.lengths.tolist()):
            if starts and sources[index] < starts[-1]:
                sources[index] = starts[-1]
                lengths[index] = min(lengths[index], self.lengths[starts[-1]])
            token_count += total_length - lengths[index]
            if token_count > max_tokens:
                starts.append(index)
                sources[index] = index
                lengths[index] = 0
                token_count = total_length
        batches = [range(*bounds) for bounds in pairwise([*starts, len(sources)])]
        return SharedPrefixes(self.sequences, sources, lengths), batches


def find_shared_prefixes(sequences: PackedSequences) -> SharedPrefixes:
    """Match each sequence with the latest source, as a query's passages are consecutive.

    A sequence becomes a source if it has a longer prefix in common with the next sequence than with the
    latest source, as the first passage of a new query does. The last token is never shared.
    """
    rows = np.split(sequences.input_ids, sequences.cu_seqlens[1:-1])
    sources = np.arange(len(sequences), dtype=np.int32)
    lengths = np.zeros(len(sequences), np.int32)
    for index in range(1, len(sequences)):
        source = sources[index - 1]
        length = _count_common_tokens(rows[index], rows[source])
        following = _count_common_tokens(rows[index + 1], rows[index]) if index + 1 < len(rows) else 0
        # Passages that merely start alike do not repay computing the query's prefix again.
        is_new_query = lengths[index - 1] > length or index - 1 == source
        if length and not (is_new_query and following > length):
            sources[index] = source
            lengths[index] = length
    return SharedPrefixes(sequences, sources, lengths)


def _count_common_tokens(row: IntArray, source: IntArray) -> int:
    limit = min(len(row) - 1, len(source))
    return int(np.append(row[:limit] != source[:limit], True).argmax())
