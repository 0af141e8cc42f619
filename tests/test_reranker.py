import copy
import dataclasses
import json
import math
import pickle
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_random_pairs, save_tiny_model

from resift import Reranker, ResiftError

FILLER = "the river runs north past the old stone mill " * 67
ANSWER = "the safe code is 4417"


@pytest.fixture(scope="module", params=["native", "openvino"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def reranker(minilm, engine):
    return Reranker(minilm, engine=engine)


@pytest.fixture(scope="module")
def tiny_reranker(tiny_model, engine):
    return Reranker(tiny_model, precision="fp32", max_length=32, engine=engine)


def test_finds_the_answer_among_mixed_lengths(reranker):
    passages = [FILLER[:900], "Green tea is brewed at about 80 degrees.", "no"]
    original_passages = list(passages)
    hits = reranker.rerank("how hot should water be for green tea", passages)
    assert (hits[0].index, hits[0].text, hits[0].span) == (1, passages[1], (0, len(passages[1])))
    assert passages == original_passages
    assert hits[0].score == pytest.approx(1 / (1 + math.exp(-hits[0].logit)), rel=1e-12)
    assert json.loads(json.dumps(dataclasses.asdict(hits[0])))["truncated"] is False


def test_high_logits_do_not_tie(tmp_path):
    directory = save_tiny_model(tmp_path, "bert", edit=lambda model: model.classifier.bias.add_(25))
    hits = Reranker(directory, precision="fp32").rerank("tea", ["red kite", "green tea", "wind"])
    assert min(hit.logit for hit in hits) > 18
    assert 1 > hits[0].score > hits[1].score > hits[2].score


def test_empty_input_and_empty_passages(reranker):
    assert reranker.rerank("tea", []) == []
    assert reranker.logits([]).shape == (0,)
    assert [0 < hit.score < 1 for hit in reranker.rerank("tea", ["", " ", "tea"])] == [True] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda reranker: reranker.rerank("q", "one string"), "must be a list"),
        (lambda reranker: reranker.rerank("q", {"id": "text"}), "must be a list"),
        (lambda reranker: reranker.rerank("q", ["a", None]), r"passages\[1\]"),
        (lambda reranker: reranker.rerank("q", ["a", "b", 7]), r"passages\[2\]"),
        (lambda reranker: reranker.rerank(["a"], "q"), "query must be a string"),
        (lambda reranker: reranker.rerank("q", ["a"], top_k=-1), "top_k=-1"),
        (lambda reranker: reranker.rerank("q", ["a"], min_score=5), "min_score=5"),
        (lambda reranker: reranker.logits(("ab", "cd")), r"pairs\[0\]"),
        (lambda reranker: reranker.logits([("a", "b"), ("a", None)]), r"pairs\[1\]"),
        (lambda reranker: list(reranker.rerank_many(["ab"])), r"queries\[0\]"),
    ],
)
def test_bad_input_is_named(tiny_reranker, call, message):
    with pytest.raises(ResiftError, match=message):
        call(tiny_reranker)


def test_key_top_k_min_score_and_ties(tiny_reranker):
    rows = [{"body": text} for text in ("tea", "red kite", "tea", "wind", "tea")]
    hits = tiny_reranker.rerank("tea", rows, key=lambda row: row["body"])
    assert [hit.index for hit in hits if hit.text == "tea"] == [0, 2, 4]
    texts = [row["body"] for row in rows]
    assert tiny_reranker.rerank("tea", iter(texts), top_k=2) == hits[:2]
    assert tiny_reranker.rerank("tea", texts, min_score=hits[0].score) == [
        hit for hit in hits if hit.score == hits[0].score
    ]


def test_a_late_answer_is_found_unless_truncating(minilm, engine, reranker):
    passage = FILLER + ANSWER
    hit, other = reranker.rerank("safe code", [FILLER, passage])
    assert hit.index == 1 and hit.logit > other.logit + 3 and not hit.truncated
    assert passage[slice(*hit.span)].endswith(ANSWER) and hit.span[0] > 0
    (truncated_hit,) = Reranker(minilm, engine=engine, long="truncate").rerank("safe code", [passage])
    assert (
        truncated_hit.truncated
        and truncated_hit.logit < hit.logit - 3
        and ANSWER not in passage[slice(*truncated_hit.span)]
    )


def test_max_and_mean_combine_the_windows_own_logits(tiny_model, tiny_reranker, engine):
    ((query, passage),) = make_random_pairs([100])
    spans = tiny_reranker.scorer.model.tokenizer([(query, passage)]).spans
    window_logits = tiny_reranker.logits([(query, passage[start:end]) for start, end in spans])
    (hit,) = tiny_reranker.rerank(query, [passage])
    assert len(window_logits) > 3
    assert (hit.logit, hit.span) == (
        pytest.approx(window_logits.max(), abs=1e-5),
        tuple(spans[window_logits.argmax()]),
    )
    by_mean = Reranker(tiny_model, precision="fp32", max_length=32, long="mean", engine=engine)
    assert by_mean.logits([(query, passage)])[0] == pytest.approx(window_logits.mean(), abs=1e-5)


def test_a_long_query_leaves_room_for_the_passage(tiny_reranker):
    hits = tiny_reranker.rerank("wind " * 100, ["tea", "red kite"])
    assert hits[0].logit != hits[1].logit
    assert all(hit.truncated for hit in hits)


def test_a_score_does_not_depend_on_its_batch(reranker):
    pairs = [("where does the river run", FILLER[:length]) for length in (20, 21, 24, 200, 205, 210, 1500)]
    expected = reranker.logits(pairs)
    np.testing.assert_allclose([reranker.logits([pair])[0] for pair in pairs], expected, atol=1e-4)


def test_eight_threads_get_the_scores_of_serial_calls(reranker):
    inputs = [make_random_pairs((1, 5, 30, 9), seed) for seed in range(24)]
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(
            list(pool.map(reranker.logits, inputs)), [reranker.logits(pairs) for pairs in inputs]
        )


def test_rerank_many_is_lazy_and_reads_on_the_callers_thread(tiny_reranker):
    database = sqlite3.connect(":memory:")  # It refuses any other thread.
    queries = (("tea", [database.execute("select 'red kite'").fetchone()[0]] * 50) for _ in count())
    results = tiny_reranker.rerank_many(queries)
    assert [len(next(results)) for _ in range(40)] == [50] * 40


@given(
    st.lists(
        st.tuples(st.text(max_size=9), st.lists(st.text(st.characters(), max_size=60), max_size=5)),
        max_size=5,
    )
)
def test_rerank_many_equals_rerank_on_any_text(tiny_reranker, inputs):
    with patch.object(tiny_reranker.scorer.engine, "preferred_pair_count", 3):
        results = list(tiny_reranker.rerank_many(inputs))
    assert len(results) == len(inputs)
    for (query, passages), hits in zip(inputs, results, strict=True):
        expected = {hit.index: hit.logit for hit in tiny_reranker.rerank(query, passages)}
        assert {hit.index: hit.logit for hit in hits} == pytest.approx(expected, abs=1e-4)
        assert [hit.logit for hit in hits] == sorted((hit.logit for hit in hits), reverse=True)
        assert all(
            hit.text == passages[hit.index] and 0 <= hit.span[0] <= hit.span[1] <= len(hit.text)
            for hit in hits
        )


def test_progress_does_not_change_the_scores(tiny_reranker):
    queries = [(query, [text for _, text in make_random_pairs()]) for query in ("tea", "wind", "salt")]
    with patch.object(tiny_reranker.scorer.engine, "preferred_pair_count", 4):
        actual, expected = (
            list(tiny_reranker.score_queries(queries, progress=shown)) for shown in (True, False)
        )
    np.testing.assert_array_equal([x.logits for x in actual], [x.logits for x in expected])


def test_a_model_that_returns_nan_names_the_pair(tmp_path, engine):
    directory = save_tiny_model(tmp_path, "bert", edit=lambda model: model.classifier.bias.fill_(math.nan))
    with pytest.raises(ResiftError, match=r"'tea'.*'red kite'"):
        Reranker(directory, engine=engine).rerank("tea", ["red kite"])


def test_logits_report_a_passage_that_has_too_many_windows(tiny_reranker, caplog):
    tiny_reranker.logits([("tea", "green tea")])
    assert not caplog.text
    assert tiny_reranker.logits([("tea", "green tea"), ("tea", "stone " * 29_000)]).shape == (2,)
    assert "For 1 pairs, the model did not read all" in caplog.text


def test_a_truncated_passage_that_is_not_returned_is_reported(tiny_model, caplog):
    reranker = Reranker(tiny_model, precision="fp32", max_length=16, long="truncate")
    passages = ["stone " * 40, "river " * 40, "wind " * 40]
    assert [hit.truncated for hit in reranker.rerank("tea", passages)] == [True] * 3
    assert not caplog.text
    reranker.rerank("tea", passages, top_k=1)
    list(reranker.rerank_many([("tea", passages)], min_score=1))
    assert [message.partition(" outside")[0] for message in caplog.messages] == [
        "For 2 passages",
        "For 3 passages",
    ]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_scores_the_same_from_another_working_directory(
    tiny_model, engine, tmp_path, monkeypatch, clone
):
    monkeypatch.chdir(tiny_model.parent)
    original = Reranker(tiny_model.name, precision="fp32", max_length=24, long="mean", engine=engine)
    monkeypatch.chdir(tmp_path)
    duplicate = clone(original)
    assert duplicate is not original
    assert duplicate.info == original.info
    np.testing.assert_allclose(
        duplicate.logits(make_random_pairs()), original.logits(make_random_pairs()), atol=1e-5
    )


def test_a_pickle_of_a_model_that_has_changed_is_refused(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    pickled = pickle.dumps(Reranker(directory, precision="fp32"))
    save_tiny_model(directory, "bert", noise=0.3)
    with pytest.raises(ResiftError, match="has changed since"):
        pickle.loads(pickled)
