import csv
import json
import shutil

import pytest

import resift
from resift import ResiftError
from resift.models.training_queries import TrainingQueries, hash_queries, write_training_queries
from resift.study import runner
from resift.study.datasets import DatasetCache
from resift.study.plan import make_plan
from resift.study.spec import read_spec
from resift.study.trial import DeviceOptions, run_trial
from resift.study.trial_inputs import TrialInputsBuilder

WHOLE_ARM = "<b>whole</b>"
UNTRAINED_SPEC = {"folds": 2, "seeds": [0], "arms": [{"name": "untrained", "trained": False}]}


@pytest.fixture(scope="module")
def study(spec, tmp_path_factory):
    return resift.run_study(spec, tmp_path_factory.mktemp("study"))


@pytest.fixture
def executed_trials(monkeypatch):
    """Records the trials that are run during the test."""
    trials = []

    def record_trial(trial, *arguments):
        trials.append(trial)
        return run_trial(trial, *arguments)

    monkeypatch.setattr(runner, "run_trial", record_trial)
    return trials


def read_stored_logits(study, key):
    stored = json.loads((study.report.parent / "trials" / f"{key}.json").read_text())
    assert stored["version"] == 1
    return stored["outcome"]["tests"]["test"]["logits"]


def test_a_known_effect_is_significant_and_identical_arms_are_not_compared(study):
    tables = study.to_dict()
    assert {(row["Arm"], row["Against"]): row["Verdict"].partition(" (")[0] for row in tables["pairs"]} == {
        (WHOLE_ARM, "short"): "better",
        ("=duplicate", "short"): "better",
    }
    assert [row["Chosen"] for row in tables["arms"]] == [0, 3, 0]
    assert [row["Cut"] for row in tables["scores"]] == [None, 1, 0, 0, 0]
    assert "go to the earlier arm: 3." in str(study)
    assert "ranks randomly" in str(study)
    assert "The selected arm is better than the first stage" in str(study)


def test_the_first_sentence_compares_the_arms_with_the_reference(study, spec, tmp_path):
    change = study.to_dict()["pairs"][0]["Change"]
    assert str(study).startswith(f"By nDCG@10 on test, short ({-change:+.3f}) is worse than {WHOLE_ARM}.\n")
    directory = shutil.copytree(study.report.parent, tmp_path / "study")
    assert resift.run_study(spec | {"reference": "short"}, directory).findings[0] == (
        f"By nDCG@10 on test, {WHOLE_ARM} ({change:+.3f}) and =duplicate ({change:+.3f}) "
        "are better than short."
    )
    answer = resift.run_study(spec | {"reference": "first stage"}, directory).findings[0]
    assert "are better than the first stage, and short (" in answer
    with pytest.raises(ResiftError, match=r"reference='shrot'.*short"):
        resift.run_study(spec | {"reference": "shrot"}, directory)


def test_a_study_whose_arms_do_not_beat_their_baselines_is_inconclusive(study, spec, tmp_path):
    directory = shutil.copytree(study.report.parent, tmp_path / "study")
    arms = [spec["arms"][0], spec["arms"][0] | {"name": "untrained", "trained": False}]
    result = resift.run_study(spec | {"arms": arms}, directory)
    assert result.findings[0].startswith("The study is inconclusive")
    baselines = [row["Against"] for row in result.to_dict()["baselines"] if row["Arm"] == "untrained"]
    assert baselines == ["first stage"]


def test_the_report_gives_the_depth_the_query_count_and_default_settings(study):
    page = study.report.read_text()
    shared_settings, _, arm_settings = page.partition("All arms: ")[2].partition("</li>")
    assert "depth 8 · test: 30 test queries · 3 seeds" in page
    assert all(text in shared_settings for text in ("loss = infonce", "weight_decay = 0.01", "max_rank = 8"))
    assert "short: <code>epochs = 2</code>, <code>max_length = 14</code></li>" in arm_settings
    assert "Lengths of" not in page


def test_max_queries_splits_a_collection_into_disjoint_test_and_training_queries(spec):
    tests = [{"data": spec["data"], "split": "train", "max_queries": 15}]
    datasets = DatasetCache()
    [fold] = make_plan(read_spec(spec | {"tests": tests}), datasets).folds
    fold_datasets = datasets.get_fold_datasets(fold)
    test_ids = fold_datasets.tests["test"].queries.keys()
    training_ids = fold_datasets.select_training_queries(fold.data).queries.keys()
    assert (len(test_ids), len(training_ids), len(test_ids | training_ids)) == (15, 25, 40)


def test_an_int8_study_reaches_the_scores_of_fp32(study, spec, tmp_path):
    int8_spec = spec | {"precision": "int8", "seeds": [0], "arms": [spec["arms"][1]]}
    result = resift.run_study(int8_spec, tmp_path)
    assert "precision = int8" in result.report.read_text()
    expected = study.to_dict()["scores"][2]["nDCG@10"]
    assert result.to_dict()["scores"][1]["nDCG@10"] == pytest.approx(expected, abs=0.05)


def test_the_report_is_self_contained_and_escapes_arm_names(study):
    page = study.report.read_text()
    assert "&lt;b&gt;whole" in page and "<b>" not in page and "href=" not in page
    assert page.count('src="') == page.count('src="data:image/png') == 2
    expected_files = {f"{name}.{suffix}" for name in study.tables for suffix in ("md", "csv", "tex")}
    assert expected_files < {path.name for path in study.report.parent.iterdir()}
    with study.report.with_name("arms.csv").open() as file:
        assert [row["Arm"] for row in csv.DictReader(file)] == ["short", WHOLE_ARM, "'=duplicate"]


def test_the_first_stage_score_equals_that_of_retrieve(study, spec):
    expected = resift.evaluate(spec["data"], resift.retrieve(spec["data"])).means
    assert study.to_dict()["scores"][0]["AP"] == pytest.approx(expected["AP"])


def test_only_new_trials_run_after_the_directories_are_moved(study, spec, tmp_path, executed_trials):
    directory = shutil.copytree(study.report.parent, tmp_path / "study")
    moved_spec = spec | {"data": str(shutil.copytree(spec["data"], tmp_path / "data"))}
    assert resift.run_study(moved_spec, directory).tables == study.tables
    short_arm = spec["arms"][0]
    new_spec = moved_spec | {"seeds": [0, 5], "arms": [short_arm, short_arm | {"name": "other", "epochs": 1}]}
    assert "3 trials to run" in str(resift.run_study(new_spec, directory, dry_run=True))
    assert not executed_trials
    resift.run_study(new_spec, directory)
    epochs_and_seeds = [
        (trial.training_options.epochs, trial.sampling_options.seed) for trial in executed_trials
    ]
    assert epochs_and_seeds == [(1, 0), (2, 5), (1, 5)]


def test_a_trial_is_independent_of_other_trials(study, spec, tmp_path):
    plan = make_plan(read_spec(spec), DatasetCache())
    trial = plan.trials["short"][2][0]
    result = run_trial(
        trial, tmp_path, DeviceOptions(), TrialInputsBuilder(DatasetCache()).build_inputs(trial)
    )
    assert result.tests["test"].logits == read_stored_logits(study, plan.keys[trial])


def test_test_judgments_do_not_affect_selection(study, spec, tmp_path):
    data = shutil.copytree(spec["data"], tmp_path / "data")
    # The better arm's lowest-ranked candidate becomes each query's only relevant passage.
    plan = make_plan(read_spec(spec), DatasetCache())
    logits = read_stored_logits(study, plan.keys[plan.trials[WHOLE_ARM][0][0]])
    rows = "".join(f"{query_id}\t{min(scores, key=scores.get)}\t1\n" for query_id, scores in logits.items())
    (data / "qrels" / "test.tsv").write_text("query-id\tcorpus-id\tscore\n" + rows)

    one_seed_spec = spec | {"seeds": [0]}
    original = resift.run_study(
        one_seed_spec, shutil.copytree(study.report.parent, tmp_path / "copy")
    ).to_dict()
    inverted = resift.run_study(one_seed_spec, tmp_path / "study", data=data).to_dict()
    assert inverted["pairs"][0]["Change"] < 0
    for expected, actual in zip(original["arms"], inverted["arms"], strict=True):
        assert actual | {"Seconds": 0} == expected | {"Seconds": 0}


def test_a_failed_or_interrupted_trial_does_not_affect_the_others(
    spec, tmp_path, executed_trials, monkeypatch
):
    arms = [{"name": "divergent", "learning_rate": 5.0}, {"name": "stable", "epochs": 1}]
    small_spec = spec | {"seeds": [0], "arms": arms}

    def interrupt_stable_trial(trial, *arguments):
        if trial.training_options.epochs == 1:
            raise KeyboardInterrupt
        return run_trial(trial, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "run_trial", interrupt_stable_trial)
        resift.run_study(small_spec, tmp_path)
    result = resift.run_study(small_spec, tmp_path)
    assert [trial.kind for trial in executed_trials] == ["trained"] * 2
    assert "collapsed" in result.failures["divergent, seed 0"]
    assert "divergent, seed 0 failed" in result.report.read_text()
    assert [row["Arm"] for row in result.to_dict()["arms"]] == ["stable"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 9999}, "9,?999"),
        ({"loss": "margin-mse"}, "The arm 'b'.*teacher"),
        ({"merger": "attention"}, "The arm 'b'.*truncate"),
        ({"min_positives": 25}, "The trial b, seed 0"),
        ({"max_rank": 9000, "skip_top": 8000}, "No group has a negative"),
        ({"data": "./missing"}, "missing.* not a file"),
    ],
)
def test_an_invalid_arm_raises_before_any_training(spec, tmp_path, options, message):
    with pytest.raises(ResiftError, match=message):
        resift.run_study(spec | {"arms": [spec["arms"][0], {"name": "b", **options}]}, tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_bm25_orders_unordered_candidates(start_model, tmp_path):
    rows = [
        f"q{number},{'q' if label else 'x'}{number} tea {index},{label}"
        for number in range(20)
        for index, label in enumerate((0, 0, 1, 0))
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage,label", *rows]))
    result = resift.run_study(
        UNTRAINED_SPEC, tmp_path / "study", data=tmp_path / "pairs.csv", model=start_model
    )
    assert result.to_dict()["scores"][0]["nDCG@10"] == 1


def test_queries_that_a_starting_model_has_seen_are_excluded(spec, start_model, tmp_path):
    tuned_model = shutil.copytree(start_model, tmp_path / "tuned")
    train_hashes = hash_queries(f"{number} code" for number in range(145, 170))
    write_training_queries(TrainingQueries(train_hashes, hash_queries(["140 code", "170 code"])), tuned_model)
    arms = [
        {"name": "base", "trained": False},
        {"name": "tuned", "trained": False, "model": str(tuned_model)},
    ]
    small_spec = spec | {"seeds": [0], "arms": arms}
    assert "19 queries are excluded" in str(resift.run_study(small_spec, tmp_path / "study"))
    for trial_file in (tmp_path / "study" / "trials").iterdir():
        per_query = json.loads(trial_file.read_text())["outcome"]["tests"]["test"]["per_query"]["AP"]
        assert set(per_query) == {f"q{number}" for number in range(171, 182)}
    datasets = DatasetCache()
    [fold] = make_plan(read_spec(small_spec), datasets).folds
    assert set(datasets.get_fold_datasets(fold).dev.queries) == {f"q{number}" for number in range(140, 145)}

    write_training_queries(
        TrainingQueries(hash_queries(f"{number} code" for number in range(152, 182))), tuned_model
    )
    with pytest.raises(ResiftError, match="has 0 of 30"):
        resift.run_study(small_spec, tmp_path / "study")


def test_columns_and_label_map_come_from_the_spec_and_from_keywords(start_model, tmp_path):
    rows = [
        f"q{number},{text}" for number in range(20) for text in (f"q{number} tea,Exact", f"x{number},Off")
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["need,offer,verdict", *rows]))
    result = resift.run_study(
        UNTRAINED_SPEC | {"columns": {"query": "need", "passage": "offer", "label": "verdict"}},
        tmp_path / "study",
        data=tmp_path / "pairs.csv",
        model=start_model,
        label_map={"Exact": 1, "Off": 0},
    )
    first_stage = result.to_dict()["scores"][0]
    assert (first_stage["nDCG@10"], first_stage["Judged@10"]) == (1, 1)


def test_a_directory_with_unrelated_files_is_rejected(spec, tmp_path):
    (tmp_path / "report.html").write_text("unrelated")
    with pytest.raises(ResiftError, match="not a study"):
        resift.run_study(spec, tmp_path)
