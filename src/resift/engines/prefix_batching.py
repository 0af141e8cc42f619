"""Shared prefixes on the engines that compute each batch's distinct tokens, and gather them for attention."""

import math

import numpy as np

from resift.inputs.prefixes import SharedPrefixes, find_shared_prefixes
from resift.inputs.sequences import IntArray, PackedSequences
from resift.models.architectures.base import Architecture

_MIN_SHARED_FRACTION = 0.1
_MAX_PADDED_RATIO = 4
"""Bounds attention's memory: a batch's padded size is at most this many times `batch_tokens`."""


def find_prefixes_to_share(architecture: Architecture, sequences: PackedSequences) -> SharedPrefixes | None:
    """None if the model is not causal, or if too few tokens are shared to repay gathering them."""
    if not architecture.is_causal:
        return None
    prefixes = find_shared_prefixes(sequences)
    return prefixes if prefixes.lengths.sum() > _MIN_SHARED_FRACTION * len(sequences.input_ids) else None


def batch_by_prefix(
    prefixes: SharedPrefixes,
    batch_tokens: int,
    stream_count: int = 1,
    length_classes: IntArray | None = None,
) -> list[IntArray]:
    """Sequence indices, by prefix and then longest first.

    A batch ends once its distinct tokens reach a budget of at most `batch_tokens`, which divides the work
    evenly among `stream_count` streams. Sequences of different `length_classes` never share a batch.
    """
    lengths = prefixes.sequences.lengths
    own_lengths = prefixes.own_lengths
    total = int(own_lengths.sum())
    budget = total / (stream_count * math.ceil(total / batch_tokens / stream_count))
    batches: list[list[int]] = [[]]
    token_count = 0
    longest = 0
    for index in np.lexsort((-lengths, prefixes.sources)).tolist():
        batch = batches[-1]
        if batch and (
            token_count >= budget
            or (len(batch) + 1) * max(longest, lengths[index]) > _MAX_PADDED_RATIO * batch_tokens
            or (length_classes is not None and length_classes[index] != length_classes[batch[0]])
        ):
            batches.append([])
            token_count = 0
            longest = 0
        batches[-1].append(index)
        token_count += own_lengths[index]
        longest = max(longest, lengths[index])
    return [np.array(batch, np.int32) for batch in batches]
