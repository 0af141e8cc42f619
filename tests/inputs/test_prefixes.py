import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from resift.inputs.prefixes import find_shared_prefixes
from resift.inputs.sequences import PackedSequences


def pack_rows(rows):
    ids = np.array([token for row in rows for token in row], np.int32)
    return PackedSequences(ids, np.zeros_like(ids), np.array(list(map(len, rows)), np.int32))


def test_each_query_computes_its_prefix_once():
    rows = [[1, 2, query, query, passage, 9] for query in (3, 4) for passage in (5, 6, 7)]
    prefixes = find_shared_prefixes(pack_rows(rows))
    assert prefixes.sources.tolist() == [0, 0, 0, 3, 3, 3]
    assert prefixes.lengths.tolist() == [0, 4, 4, 0, 4, 4]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=8), max_size=20), st.integers(1, 30))
def test_a_shared_token_has_the_same_preceding_tokens_and_batch_as_its_source(rows, max_tokens):
    prefixes, batches = find_shared_prefixes(pack_rows(rows)).split_batches(max_tokens)
    contexts = [row[: position + 1] for row in rows for position in range(len(row))]
    assert [contexts[token] for token in prefixes.distinct_tokens[prefixes.inverse]] == contexts
    assert [index for batch in batches for index in batch] == list(range(len(rows)))
    assert (prefixes.own_lengths > 0).all()
    for batch in batches:
        assert len(batch) == 1 or prefixes.own_lengths[batch].sum() <= max_tokens
        assert set(prefixes.sources[batch]) <= set(batch)
        assert not prefixes.lengths[prefixes.sources[batch]].any()
