from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from resift.inputs.batching import batch_by_length, batch_in_order

LENGTHS = st.lists(st.integers(1, 40), max_size=60).map(np.int32)


@given(LENGTHS, st.integers(1, 100), st.booleans())
def test_padded_batches_hold_each_sequence_once_within_the_budget(lengths, max_tokens, equal_lengths):
    batches = list(batch_by_length(lengths, max_tokens, equal_lengths=equal_lengths))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= max_tokens for batch in batches)
    assert not equal_lengths or all(len(set(lengths[batch])) == 1 for batch in batches)


@given(LENGTHS, st.integers(1, 100))
def test_packed_batches_are_in_order_and_full(lengths, max_tokens):
    batches = list(batch_in_order(lengths, max_tokens))
    assert [index for batch in batches for index in batch] == list(range(len(lengths)))
    assert all(len(batch) == 1 or lengths[batch].sum() <= max_tokens for batch in batches)
    assert all(
        lengths[batch.start : after.start + 1].sum() > max_tokens for batch, after in pairwise(batches)
    )
