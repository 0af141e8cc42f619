import numpy as np
import pytest

from resift.engines.prefix_batching import batch_by_prefix
from resift.inputs.prefixes import find_shared_prefixes
from resift.inputs.scheduler import get_padded_lengths
from resift.inputs.sequences import PackedSequences


def make_sequences(query_count, passage_count, prefix_length, max_passage_length):
    generator = np.random.default_rng(0)
    rows = [
        np.concatenate([prefix, generator.integers(1 << 30, size=generator.integers(1, max_passage_length))])
        for prefix in generator.integers(1 << 30, size=(query_count, prefix_length))
        for _ in range(passage_count)
    ]
    input_ids = np.concatenate(rows, dtype=np.int32)
    return PackedSequences(input_ids, np.zeros_like(input_ids), np.array([*map(len, rows)], np.int32))


def count_distinct_tokens(sequences):
    return len(find_shared_prefixes(sequences).distinct_tokens)


def test_batches_keep_most_of_the_saving():
    sequences = make_sequences(query_count=5, passage_count=40, prefix_length=80, max_passage_length=160)
    batches = batch_by_prefix(find_shared_prefixes(sequences), 1024)
    assert sorted(np.concatenate(batches)) == list(range(len(sequences)))
    token_counts = [count_distinct_tokens(sequences.select_rows(batch)) for batch in batches]
    assert max(token_counts) < 1024 + 2 * sequences.lengths.max()
    assert sum(token_counts) < 1.15 * count_distinct_tokens(sequences) < 0.65 * len(sequences.input_ids)


@pytest.mark.parametrize("stream_count", [1, 2, 3])
def test_a_small_call_has_one_batch_per_stream(stream_count):
    sequences = make_sequences(query_count=1, passage_count=20, prefix_length=20, max_passage_length=60)
    assert len(batch_by_prefix(find_shared_prefixes(sequences), 1024, stream_count)) == stream_count


def test_padding_is_bounded_and_length_classes_stay_apart():
    sequences = make_sequences(query_count=1, passage_count=200, prefix_length=400, max_passage_length=20)
    classes = get_padded_lengths(sequences.lengths)
    for batch in batch_by_prefix(find_shared_prefixes(sequences), 1024, 1, classes):
        assert len(batch) * sequences.lengths[batch].max() <= 4096
        assert len(set(classes[batch])) == 1
