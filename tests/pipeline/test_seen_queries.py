"""Queries that a model was trained on stay out of the measures of `run`, `evaluate` and `compare`."""

import json
import shutil

import pytest
from toy import save_toy_collection
from typer.testing import CliRunner

import resift
from resift import ResiftError
from resift.cli.app import app
from resift.models.training_queries import TrainingQueries, hash_queries, write_training_queries

pytest.importorskip("ir_measures")

TEST_IDS = [f"q{number}" for number in range(104, 110)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_toy_collection(tmp_path_factory.mktemp("data"), {"dev": 4, "test": 6}, others=2)


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def mark_seen(model, train=(), validation=()):
    """Case and spacing differ from the collection's, as in a copy of the data."""
    hashes = (hash_queries(f" {key[1:]}  CODE" for key in ids) for ids in (train, validation))
    write_training_queries(TrainingQueries(*hashes), model)


def run_model(data, model, output=None, **options):
    return resift.run(data, output, model=resift.Reranker(model, precision="fp32"), **options)


def test_seen_queries_are_ranked_but_not_measured(data, model, tmp_path):
    mark_seen(model, TEST_IDS[:2], TEST_IDS[2:3])
    output = tmp_path / "out.trec"
    result = run_model(data, model, output)
    assert (list(result.run), result.comparison.queries) == (TEST_IDS, TEST_IDS[3:])
    assert (result.to_dict()["seen"], result.to_dict()["excluded"]) == (True, 3)
    assert "Excluded: 3 queries" in str(result)

    shutil.rmtree(model)
    renamed_qrels = shutil.copy(data / "qrels/test.tsv", tmp_path / "other.tsv")
    for source in (output, result.run):
        evaluation = resift.evaluate(renamed_qrels, source)
        assert (evaluation.means, evaluation.unjudged) == (result.comparison.means["re-ranked"], [])
        for runs in ([result.first_stage, source], [source, result.first_stage]):
            comparison = resift.compare(renamed_qrels, runs, "RR")
            assert [list(evaluation.per_query["RR"]) for evaluation in comparison.evaluations.values()] == [
                TEST_IDS[3:]
            ] * 2
    for flags, query_count in (([], 3), (["--include-seen"], 6)):
        stdout = CliRunner().invoke(app, ["eval", str(data), str(output), "--json", *flags]).stdout
        assert json.loads(stdout)["queries"] == query_count


@pytest.mark.parametrize("has_hashes", [True, False])
def test_there_is_no_verdict_if_every_query_was_seen(data, model, tmp_path, has_hashes):
    if has_hashes:
        mark_seen(model, TEST_IDS)
    else:
        (model / "training.json").write_text(
            json.dumps({"kept": "trained", "data": data.name, "split": "test"})
        )
    output = tmp_path / "out.trec"
    result = run_model(data, model, output)
    assert (result.comparison, result.seen, len(result.run)) == (None, True, 6)
    assert "no verdict" in str(result)

    included = run_model(data, model, output, include_seen=True)
    assert included.comparison.queries == TEST_IDS
    assert "Included: 6 queries" in str(included)
    with pytest.raises(ResiftError, match=r"all 6 judged.*--include-seen"):
        resift.compare(data, [result.first_stage, output])


def test_hashes_overrule_the_name_of_the_collection(data, model):
    mark_seen(model, ["q999"])
    (model / "training.json").write_text(json.dumps({"kept": "trained", "data": data.name, "split": "test"}))
    assert run_model(data, model).comparison.queries == TEST_IDS


def test_training_queries_choose_no_setting(data, model):
    mark_seen(model, ["q100", "q101"], ["q102"])
    assert sorted(run_model(data, model, fuse=True).tuning.queries) == ["q102", "q103"]
    mark_seen(model, ["q100", "q101", "q102", "q103", *TEST_IDS[:2]])
    result = run_model(data, model, fuse=True)
    assert sorted(result.tuning.queries + result.comparison.queries) == TEST_IDS[2:]


@pytest.mark.parametrize(("option", "query_count"), [("fuse", 2), ("sweep_depth", 4)])
def test_queries_that_chose_the_fusion_weight_are_not_evaluated(data, model, tmp_path, option, query_count):
    dev = resift.load(data, split="dev")
    run_model(dev, model, tmp_path / "out.trec", **{option: True})
    assert len(resift.evaluate(dev, tmp_path / "out.trec", "RR").per_query["RR"]) == query_count
