import sqlite3
import tracemalloc

import pytest

from resift import Collection, ResiftError
from resift.data.corpus import Corpus
from resift.pipeline.candidates import ScoringTasks


def make_collection(texts):
    corpus = Corpus.from_stream("texts", lambda: ((key, text, "texts") for key, text in texts()))
    return Collection("mine", corpus, {f"q{n}": "tea" for n in range(200)})


@pytest.mark.parametrize("indexed", [False, True])
def test_each_task_has_the_texts_of_its_top(indexed):
    texts = {"a": "thé \ud800\n", "b": "", "c": "kite"}
    collection = make_collection(texts.items)
    if indexed:
        collection.corpus.open_index("en")
    tasks = ScoringTasks(collection, {"q0": {"a": 1, "b": 2, "gone": 0}, "q1": {"c": 1}}, 2)
    assert [list(task.passages.items()) for task in tasks] == [
        [("b", ""), ("a", texts["a"])],
        [("c", "kite")],
    ]
    with pytest.raises(ResiftError, match=r"'gone' is not in texts \(1 of 2"):
        ScoringTasks(collection, {"q0": {"a": 1, "gone": 0}}, 2)


def test_texts_are_not_all_in_memory():
    collection = make_collection(lambda: ((f"p{n}", f"{n:100000}") for n in range(200)))
    tracemalloc.start()
    tasks = ScoringTasks(collection, {f"q{n}": {f"p{n}": 1} for n in range(200)}, 1)
    length = sum(len(text) for task in tasks for text in task.passages.values())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 20_000_000 and peak < length / 4


def test_a_full_temporary_directory_is_reported(monkeypatch):
    def connect_with_size_limit(*args, connect=sqlite3.connect, **kwargs):
        database = connect(*args, **kwargs)
        database.execute("PRAGMA max_page_count = 8")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_size_limit)
    with pytest.raises(ResiftError, match=r"full.*TMPDIR"):
        ScoringTasks(make_collection({"a": "tea " * 100_000}.items), {"q0": {"a": 1}}, 1)
