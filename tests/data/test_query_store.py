import pickle
import random

import pytest

from resift import ResiftError
from resift.data import query_store
from resift.data.options import TableOptions
from resift.data.query_store import QueryStore
from resift.data.trec import read_run_source


@pytest.mark.parametrize("max_memory_bytes", [1, 1 << 20])
def test_it_behaves_as_a_dict(monkeypatch, max_memory_bytes):
    monkeypatch.setattr(query_store, "MAX_MEMORY_BYTES", max_memory_bytes)
    rng = random.Random(0)
    store = QueryStore()
    expected = {}
    for _ in range(300):
        key = f"q\ud800{rng.randrange(20)}"
        if rng.random() < 0.2:
            assert store.pop(key, None) == expected.pop(key, None)
        else:
            store[key] = expected[key] = {str(index): rng.random() for index in range(rng.randrange(5))}
        assert list(store.items()) == list(expected.items())
    copy = pickle.loads(pickle.dumps(store))
    assert (type(copy), copy) == (dict, expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("spills_runs", [False, True])
def test_a_run_is_read_whole_in_any_order_of_lines(tmp_path, seed, spills_runs):
    rng = random.Random(seed)
    rows = [(f"q{query}", f"d{passage}", rng.random()) for query in range(5) for passage in range(4)]
    rows[5 * seed :] = rng.sample(rows[5 * seed :], len(rows[5 * seed :]))
    expected = {}
    for query_id, passage_id, score in rows:
        expected.setdefault(query_id, {})[passage_id] = score
    path = tmp_path / "run.trec"
    text = "".join(f"{query_id} Q0 {passage_id} 1 {score} x\n" for query_id, passage_id, score in rows)
    path.write_text(text)
    options = TableOptions(spills_runs=spills_runs)
    assert list(read_run_source(path, options).items()) == list(expected.items())
    path.write_text(f"{text}{rows[0][0]} Q0 {rows[0][1]} 1 7 x\n")
    with pytest.raises(ResiftError, match="line 21"):
        read_run_source(path, options)
