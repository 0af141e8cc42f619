import json
import random

import pytest
import transformers
from tiny import save_tiny_model
from toy import FILLER, save_toy_collection
from typer.testing import CliRunner

import resift
from resift.cli.app import app
from resift.study.spec import PRESETS, read_spec


@pytest.fixture(scope="module")
def noisy_model(tmp_path_factory):
    """A one-layer BERT without a head, whose logits differ enough between passages without training."""
    return save_tiny_model(
        tmp_path_factory.mktemp("noisy-model"), "bert", transformers.AutoModel, num_hidden_layers=1
    )


def save_webap(directory):
    rng = random.Random(0)

    def make_block(grade, word_count):
        return f"<{grade}><SENTENCE>{' '.join(rng.choices(FILLER, k=word_count))}</SENTENCE></{grade}>"

    documents = "".join(
        f"<DOC><DOCNO>p{number}</DOCNO><TARGET_QID>{number}</TARGET_QID><TEXT>{make_block('NONE', 20)}"
        f"{make_block('GOOD', rng.randint(4, 12))}{make_block('NONE', 20)}</TEXT></DOC>"
        for number in range(12)
    )
    directory.mkdir()
    (directory / "grade.trectext_patched").write_text(f"<ROOT>{documents}</ROOT>")
    queries = [{"number": str(number), "text": f"{number} kite"} for number in range(12)]
    (directory / "gov2.query.json").write_text(json.dumps({"queries": queries}))
    return directory


def test_presets_fix_the_options_that_define_their_experiments():
    assert len(PRESETS) == 8
    for name in ("depth", "ratio", "size", "budget"):
        spec = read_spec(name)
        assert (spec.options.loss, spec.options.skip_top, spec.options.depth) == ("pointwise", 10, 10)
        assert spec.options.min_positives == max(arm.num_positives for arm in spec.arms)
    assert max(arm.num_negatives for arm in read_spec("ratio").arms) == 32
    assert [test.one_positive for test in read_spec("depth").tests] == [False, True]


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_runs_on_a_tiny_collection(preset, noisy_model, tmp_path):
    small_spec = {"extends": preset, "seeds": [0], "options": {"epochs": 1, "batch_size": 64}}
    if preset == "negative-lengths":
        data = save_webap(tmp_path / "data")
        small_spec["folds"] = 2
    else:
        positive_count = read_spec(preset).options.min_positives
        data = save_toy_collection(
            tmp_path / "data", {"train": 2, "dev": 2, "test": 3}, positives=positive_count, others=14
        )
    result = resift.run_study(small_spec, tmp_path / "study", data=data, model=noisy_model)
    spec = read_spec(preset)
    assert not result.failures
    assert len(result.tables["pairs"].rows) == len(spec.tests) * len(spec.arms) * (len(spec.arms) - 1) // 2
    assert ("for a budget of 2400" in str(result)) == (preset == "budget")
    assert ("Shapiro-Wilk" in result.report.read_text()) == (preset == "negative-lengths")


def test_a_dry_run_lists_the_trials_and_writes_nothing(toy, start_model, tmp_path):
    arguments = [
        "study",
        "losses",
        "--data",
        toy,
        "--model",
        start_model,
        "-o",
        tmp_path / "study",
        "--dry-run",
    ]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "14 trials to run, in about" in result.stdout and "bertlets, seed 2" in result.stdout
    assert not (tmp_path / "study").exists()
