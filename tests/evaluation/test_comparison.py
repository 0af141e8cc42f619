import json

import pytest

from resift import ResiftError, compare, evaluate, load, retrieve
from resift.pipeline.demo import COLLECTION

pytest.importorskip("ir_measures")


def make_run(ranks):
    return {f"q{i}": {"answer": -rank, "x": -1.5, "y": -2.5} for i, rank in enumerate(ranks)}


QRELS = {f"q{i}": {"answer": 1} for i in range(10)}
RUNS = {
    "base": make_run([2] * 10),
    "good": make_run([1] * 8 + [2] * 2),
    "mixed": make_run([1, 1, 3, 3, 3, 2, 2, 2, 2, 2]),
}


def test_each_run_is_tested_against_the_first():
    good, mixed = compare(QRELS, RUNS, "RR").differences
    assert (good.run, good.mean, good.wins, good.ties, good.losses) == ("good", 0.4, 8, 2, 0)
    assert (good.p, good.p_holm, good.significant) == (2 / 256, 4 / 256, True)
    assert 0 < good.low < good.mean < good.high <= 0.5
    assert (mixed.wins, mixed.ties, mixed.losses, mixed.significant) == (2, 5, 3, False)
    assert mixed.low < 0 < mixed.mean < mixed.detectable


def test_the_family_is_every_run_on_every_measure():
    assert compare(QRELS, RUNS, ["RR", "P@1"]).differences[0].p_holm == 4 * 2 / 256


def test_all_pairs_are_one_family():
    tests = compare(QRELS, RUNS, "RR", all_pairs=True).differences
    assert [(test.baseline, test.run) for test in tests] == [
        ("base", "good"),
        ("base", "mixed"),
        ("good", "mixed"),
    ]
    for test in tests:
        [alone] = compare(QRELS, {name: RUNS[name] for name in (test.baseline, test.run)}, "RR").differences
        assert (test.mean, test.p, test.low, test.wins) == (alone.mean, alone.p, alone.low, alone.wins)
    assert [test.p for test in tests] == [2 / 256, pytest.approx(tests[1].p_holm), 2 / 64]
    assert (tests[0].p_holm, tests[2].p_holm) == (3 * 2 / 256, 2 * 2 / 64)
    assert [test.significant for test in tests] == [True, False, False]


def test_the_result_does_not_depend_on_the_order_of_the_queries():
    assert compare(dict(reversed(QRELS.items())), RUNS).differences == compare(QRELS, RUNS).differences


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("qrels", [QRELS, {"q0": QRELS["q0"]}])
def test_equal_runs_and_single_queries_give_valid_json(qrels):
    comparison = compare(qrels, {"a": RUNS["base"], "b": RUNS["base"]}, "RR")
    assert (
        json.loads(json.dumps(comparison.to_dict(per_query=True), allow_nan=False))["differences"][0]["p"]
        == 1
    )


def test_notes_name_the_run(caplog):
    compare({"q1": {"a": 1}, "q2": {"b": 1}}, {"mine": {"q1": {"doc-a": 1.0}, "q9": {"z": 1.0}}})
    missing, unjudged, ids = caplog.messages
    assert "mine" in missing and "missing" in missing and "1 (such as 'q2')" in missing
    assert "unjudged" in unjudged and "1 (such as 'q9')" in unjudged
    assert "passage ids" in ids


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ({"base": RUNS["base"], "odd": {"z": {"a": 1.0}}}, "No query is in both the run 'odd'"),
        ({"odd": {"q0": {"a": float("nan")}}}, "run 'odd', query 'q0'"),
        (["a.trec", "a.trec"], "given twice"),
        ("a.trec", "list of files"),
        ({}, "list of files"),
    ],
)
def test_bad_runs(runs, message):
    with pytest.raises(ResiftError, match=message):
        compare(QRELS, runs)


def test_the_level_is_the_collections_and_listed_runs_are_numbered():
    collection = load(COLLECTION)
    run = retrieve(collection)
    comparison = compare(collection, [run, run], "AP")
    assert (comparison.relevance_level, list(comparison.means)) == (2, ["run 1", "run 2"])
    assert comparison.means["run 1"] == evaluate(COLLECTION, run, "AP").means


def test_a_level_above_every_grade_is_noted(caplog):
    compare({"q": {"a": 1}}, [{"q": {"a": 1.0}}], relevance_level=2)
    assert "No judgment has the grade 2 or more" in caplog.text
