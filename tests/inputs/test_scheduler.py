import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from resift.inputs.scheduler import BATCH_TOKENS, BatchScheduler, get_padded_lengths


@given(st.lists(st.integers(3, 2000), max_size=80), st.integers(1, 8), st.booleans())
def test_each_sequence_is_scheduled_once_within_the_budget(lengths, stream_count, mixes_lengths):
    lengths = np.array(lengths, np.int32)
    batches = list(BatchScheduler(384, mixes_lengths).make_batches(lengths, stream_count))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or lengths[batch].sum() <= BATCH_TOKENS for batch in batches)
    assert mixes_lengths or all(len(set(get_padded_lengths(lengths[batch]))) == 1 for batch in batches)


def test_ten_similar_lengths_make_one_batch_per_stream():
    lengths = np.arange(70, 100, 3, dtype=np.int32)
    assert len(list(BatchScheduler(384, True).make_batches(lengths, 2))) == 2


def test_a_single_stream_is_preferred_when_one_sequence_dominates():
    scheduler = BatchScheduler(384, True)
    assert scheduler.prefers_single_stream(np.array([90]), 2)
    assert scheduler.prefers_single_stream(np.array([500, 20]), 2)
    assert not scheduler.prefers_single_stream(np.array([90, 80]), 2)
    assert not scheduler.prefers_single_stream(np.array([90]), 1)
