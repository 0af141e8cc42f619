"""Splitting pairs into chunks to tokenize, and sequences into batches to run."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from resift.inputs.sequences import Indices, IntArray
from resift.inputs.windows import Pair

_CHARACTERS_PER_PAIR = 4096


def chunk_pairs(pairs: Iterable[Pair], max_pair_count: int) -> Iterator[list[Pair]]:
    """A chunk of long passages has fewer pairs, which bounds memory."""
    chunk: list[Pair] = []
    character_count = 0
    for pair in pairs:
        chunk.append(pair)
        character_count += len(pair[1])
        if len(chunk) == max_pair_count or character_count > max_pair_count * _CHARACTERS_PER_PAIR:
            yield chunk
            chunk = []
            character_count = 0
    if chunk:
        yield chunk


def deduplicate_items[T: Hashable](items: Iterable[T]) -> tuple[list[T], IntArray]:
    """The distinct items, and each item's index among them."""
    indices: dict[T, int] = {}
    inverse = np.fromiter((indices.setdefault(item, len(indices)) for item in items), np.int32)
    return list(indices), inverse


def batch_in_order(token_counts: Indices, max_tokens: float) -> Iterator[range]:
    """Consecutive items that are not padded, in batches of at most `max_tokens`, or of one item."""
    totals = np.cumulative_sum(token_counts, dtype=np.int64, include_initial=True)
    start = 0
    while start < len(token_counts):
        stop = max(int(np.searchsorted(totals, totals[start] + max_tokens, side="right")) - 1, start + 1)
        yield range(start, stop)
        start = stop


def batch_by_length(lengths: IntArray, max_tokens: int, *, equal_lengths: bool = False) -> Iterator[IntArray]:
    """Indices, longest first, in batches of at most `max_tokens` after padding, or of one sequence."""
    order = np.argsort(-lengths, kind="stable").astype(np.int32)
    while len(order):
        longest = lengths[order[0]]
        batch = order[: max(1, max_tokens // longest)]
        if equal_lengths:
            batch = batch[lengths[batch] == longest]
        yield batch
        order = order[len(batch) :]
