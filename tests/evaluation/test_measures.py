import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift import ResiftError, evaluate

pytrec_eval = pytest.importorskip("pytrec_eval")

CUTOFFS = (5, 10, 15, 20, 30, 100, 200, 500, 1000)
TREC_NAMES = {"map": "AP", "ndcg": "nDCG", "recip_rank": "RR", "Rprec": "Rprec", "bpref": "Bpref"} | {
    f"{reference}_{cutoff}": f"{actual}@{cutoff}"
    for reference, actual in {"P": "P", "recall": "R", "ndcg_cut": "nDCG", "map_cut": "AP"}.items()
    for cutoff in CUTOFFS
}


@pytest.mark.parametrize(
    ("expected", "qrels", "run", "level"),
    [
        ("out.test.aq", "qrels.test", "results.test", 1),
        ("out.test.aq", "qrels.test.with-comments", "results.test", 1),
        ("out.test.aqc", "qrels.test", "results.trunc", 1),
        ("out.test.aql", "qrels.rel_level", "results.test", 2),
    ],
)
def test_trec_evals_own_expected_output(shared, expected, qrels, run, level):
    directory = shared / "native" / "trec_eval"
    result = evaluate(directory / qrels, directory / run, list(TREC_NAMES.values()), relevance_level=level)
    lines = [line.split() for line in (directory / expected).read_text().splitlines()]
    reference = {(TREC_NAMES[line[0]], line[1]): line[2] for line in lines if line[0] in TREC_NAMES}
    actual = {
        (measure, query): f"{value:.4f}"
        for measure, values in result.per_query.items()
        for query, value in (values | {"all": result.means[measure]}).items()
    }
    assert actual == reference


passages = st.sampled_from("abcdefghijklmnop")


@given(
    grades=st.dictionaries(passages, st.integers(0, 3), min_size=1),
    hits=st.dictionaries(passages, st.integers(0, 4).map(float), min_size=1),
    level=st.integers(1, 3),
)
def test_any_measure_alone_agrees_with_trec_eval_on_runs_full_of_ties(grades, hits, level):
    names = ["map", "ndcg", "recip_rank", "Rprec", "bpref", "P_5", "recall_15", "ndcg_cut_15", "map_cut_5"]
    reference = pytrec_eval.RelevanceEvaluator({"q": grades}, names, level).evaluate({"q": hits})["q"]
    for name in names:
        actual = evaluate({"q": grades}, {"q": hits}, TREC_NAMES[name], relevance_level=level)
        assert actual.means == {TREC_NAMES[name]: pytest.approx(reference[name])}
    reciprocal_rank = evaluate({"q": grades}, {"q": hits}, "RR@3", relevance_level=level).means["RR@3"]
    assert reciprocal_rank == pytest.approx(reference["recip_rank"] if reference["recip_rank"] > 1 / 4 else 0)


def test_a_missed_passage_counts_against_a_perfect_order():
    means = evaluate({"q": {"a": 1, "b": 1}}, {"q": {"a": 2.0, "x": 1.0}}, ["nDCG@10", "AP"]).means
    assert means == pytest.approx({"nDCG@10": 0.6131, "AP": 0.5}, abs=5e-5)


@pytest.mark.parametrize("hits", [{"a": 1.0, "b": 1.0}, {"b": 1.0, "a": 1.0}])
def test_every_measure_has_the_same_tie_rule(hits):
    means = evaluate({"q": {"a": 1}}, {"q": hits}, ["RR", "RR@10", "AP", "Judged@1", "Success@1"]).means
    assert means == {"RR": 0.5, "RR@10": 0.5, "AP": 0.5, "Judged@1": 0, "Success@1": 0}


def test_scores_that_float32_would_merge_stay_apart():
    assert evaluate({"q": {"a": 1}}, {"q": {"a": 1 + 1e-12, "b": 1.0}}, "AP").means == {"AP": 1}


def test_missing_queries_count_as_zero_and_unjudged_ones_are_excluded():
    result = evaluate({"q1": {"a": 1}, "q2": {"b": 1}, "q9": {}}, {"q1": {"a": 1.0}, "q9": {"z": 1.0}}, "RR")
    assert (result.means, result.missing, result.unjudged) == ({"RR": 0.5}, ["q2"], ["q9"])


def test_a_query_with_no_hits():
    result = evaluate({"q1": {"a": 1}, "q2": {"b": 1}}, {"q1": {"a": 1.0}, "q2": {}}, "RR")
    assert (result.means, result.judged, result.missing) == ({"RR": 0.5}, 0.5, ["q2"])


def test_nothing_relevant_and_nothing_found_is_zero():
    assert set(evaluate({"q": {"a": 0}}, {"q": {"a": 1.0}}).means.values()) == {0}
    assert set(evaluate({"q": {"a": 1}}, {"q": {}}).means.values()) == {0}


def test_a_query_whose_only_grade_is_negative():
    result = evaluate({"q1": {"a": -2}, "q2": {"a": -2, "b": 1}}, {q: {"a": 2, "b": 1} for q in ("q1", "q2")})
    assert (result.per_query["AP"], result.judged) == ({"q1": 0, "q2": 0.5}, 0.75)


def test_the_judged_fraction_counts_hits_below_the_last_judged_one():
    hits = {f"p{rank}": -rank for rank in range(40)}
    result = evaluate({"q": {"p0": 1, "p1": 0}}, {"q": hits}, ["Judged@50", "Judged@20"])
    assert (result.judged, result.means) == (0.2, {"Judged@50": 0.05, "Judged@20": 0.1})


def test_names_stay_as_typed_and_their_own_level_wins():
    names = ["mrr@10", "RR@10", "RR(rel=1)@10", "MAP"]
    means = evaluate({"q": {"a": 1, "b": 2}}, {"q": {"a": 2, "b": 1}}, names, relevance_level=2).means
    assert means == dict(zip(names, [0.5, 0.5, 1, 0.5], strict=True))


def test_numpy_values_are_numbers():
    assert evaluate({"q": {"a": np.int64(1)}}, {"q": {"a": np.float32(0.5)}}, "AP").means == {"AP": 1}


@pytest.mark.parametrize("name", ["nope", "P", "Judged", "P@0", "nDCG(rel=2)", "Rprec@5", "nDCG@ten", ""])
def test_bad_measures(name):
    with pytest.raises(ResiftError, match=re.escape(repr(name))):
        evaluate({"q": {"a": 1}}, {"q": {"a": 1.0}}, [name])


@pytest.mark.parametrize(
    ("qrels", "run", "message"),
    [
        ({"q": {"a": 1}}, {"other": {"a": 1.0}}, "No query is in both"),
        ({}, {"q": {"a": 1.0}}, "holds no judgments"),
        ({"q": {"a": 1}}, {"q": {"a": float("nan")}}, "query 'q', passage 'a' has nan"),
        ({"q": {"a": 1}}, {"q": {"a": "9"}}, "query 'q', passage 'a' has '9'"),
        ({"q": {"7": 1}}, {"q": {None: 1.0}}, "strings or integers as ids"),
        ({"q": {"a": 1}}, {"q": ["a"]}, "passage id: number"),
        ({"q": {"a": 0.5}}, {"q": {"a": 1.0}}, "grade 0.5"),
        ({"q": {"a": 10**12}}, {"q": {"a": 1.0}}, "whole numbers, up to"),
    ],
)
def test_bad_input(qrels, run, message):
    with pytest.raises(ResiftError, match=message):
        evaluate(qrels, run)


def test_without_ir_measures_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ir_measures", None)
    with pytest.raises(ResiftError, match="pip install ir_measures"):
        evaluate({"q": {"a": 1}}, {"q": {"a": 1.0}})


@given(
    grades=st.dictionaries(passages, st.integers(-1, 3), min_size=1).filter(
        lambda grades: max(grades.values()) >= 0
    ),
    hits=st.dictionaries(passages, st.integers(0, 4).map(float), min_size=1),
    level=st.integers(1, 3),
)
def test_judged_only_agrees_with_trec_eval(grades, hits, level):
    names = ["map", "ndcg", "recip_rank", "Rprec", "bpref", "P_5", "recall_5", "ndcg_cut_5", "map_cut_5"]
    evaluator = pytrec_eval.RelevanceEvaluator({"q": grades}, names, level, judged_docs_only_flag=True)
    reference = evaluator.evaluate({"q": hits})["q"]
    expected = {TREC_NAMES[name]: reference[name] for name in names}
    actual = evaluate({"q": grades}, {"q": hits}, list(expected), relevance_level=level, judged_only=True)
    assert actual.means == pytest.approx(expected)


def test_judged_only_applies_per_measure_and_never_to_the_judged_fraction():
    qrels = {"q": {"a": 1, "b": 2}}
    run = {"q": {"x": 4.0, "a": 3.0, "y": 2.0, "b": 1.0}}
    expected = {"RR@1": 0, "RR(judged_only=True)@1": 1, "RR(rel=2, judged_only=True)": 0.5}
    assert evaluate(qrels, run, list(expected)).means == expected
    result = evaluate(qrels, run, ["RR@1", "Judged@4"], judged_only=True)
    assert (result.means, result.judged) == ({"RR@1": 1, "Judged@4": 0.5}, 0.5)


@pytest.mark.parametrize("name", ["Judged(judged_only=True)@5", "AP(judged_only=no)", "AP(rel=1,rel=2)"])
def test_invalid_measure_arguments(name):
    with pytest.raises(ResiftError, match=re.escape(name)):
        evaluate({"q": {"a": 1}}, {"q": {"a": 1.0}}, name)
