import json
import shutil
from dataclasses import replace

import pytest
from toy import save_toy_collection

import resift
from resift import Reranker, ResiftError
from resift.evaluation.measures import Evaluation
from resift.models.artifacts import ARTIFACT_DIRECTORY
from resift.outputs import lock_output
from resift.training import trainer
from resift.training.module import TrainingModule
from resift.training.options import TrainingOptions, compute_schedule
from resift.training.results import compare_stages


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def evaluate_on_test(toy, model):
    ranker = Reranker(model, precision="fp32")
    return resift.run(toy, model=ranker, depth=8).comparison.means["re-ranked"]["nDCG@10"]


def test_the_model_learns_and_the_output_records_the_run(trained, toy):
    assert evaluate_on_test(toy, trained.output) == 1 > trained.scores["first stage"]
    assert trained.comparison.differences[0].significant and "better" in str(trained)
    assert Reranker(trained.output, precision="fp32").info.max_length == 40
    assert [path.name for path in trained.output.parent.iterdir()] == ["model"]
    card = (trained.output / "README.md").read_text()
    assert all(
        word in card for word in ("40 queries, 4 pairs per query", "infonce", "seed", "1.0000", trained.data)
    )
    assert json.loads((trained.output / "training.json").read_text())["validation"]["source"] == "dev"
    log = [json.loads(line) for line in (trained.output / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log if "nDCG@10" in row] == list(range(10, 81, 10)) and len(log) == 80
    assert (trained.output / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("loss", ["pointwise", "bertlets", "pairwise"])
def test_each_loss_learns(train_tiny, toy, tmp_path, loss):
    assert (
        evaluate_on_test(toy, train_tiny(tmp_path / "out", loss=loss, epochs=10, validate_every=50).output)
        > 0.95
    )


def test_a_teacher_replaces_judgments(train_tiny, trained, toy, tmp_path):
    data = save_toy_collection(tmp_path / "data", {"train": 50}, judged=False)
    result = train_tiny(
        tmp_path / "out", data, teacher=trained.output, loss="margin-mse", epochs=10, patience=10
    )
    assert result.validation == "held-out, graded by the teacher"
    assert evaluate_on_test(toy, result.output) > 0.95


@pytest.mark.parametrize("split", ["dev", "test"])
def test_an_unreadable_evaluation_split_is_an_error(train_tiny, encoder, tmp_path, split):
    data = save_toy_collection(tmp_path / "data", {"train": 10, "dev": 5, "test": 5})
    (data / "qrels" / f"{split}.tsv").write_bytes(b"\xff")
    spec = {"arms": [{"name": "a"}]}
    for call in (
        lambda: train_tiny(tmp_path / "out", data),
        lambda: resift.sample(data, tmp_path / "out"),
        lambda: resift.run_study(spec, tmp_path / "out", data=data, model=encoder),
    ):
        with pytest.raises(ResiftError, match=f"{split} split .* cannot be read"):
            call()
    assert not (tmp_path / "out").exists()


def test_queries_are_held_out_without_a_dev_split(train_tiny, tmp_path):
    data = save_toy_collection(tmp_path / "data", {"train": 40, "test": 5})
    result = train_tiny(tmp_path / "out", data, epochs=1)
    validation_ids = set(result.comparison.queries)
    training_ids = {group.query_id for group in result.training_set.groups}
    assert result.validation == "held-out" and (len(validation_ids), len(training_ids)) == (8, 32)
    assert not validation_ids & training_ids


def test_overwrite_drops_a_job_with_other_inputs(train_tiny, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("resift.training.fine_tuning.write_model_card", lambda *_: 1 / 0)
        train_tiny(tmp_path / "out", epochs=2)
    assert read_weights(train_tiny(tmp_path / "out", epochs=1, overwrite=True).output) == read_weights(
        train_tiny(tmp_path / "other", epochs=1).output
    )


def test_a_sampled_file_trains_as_its_collection_does(train_tiny, toy, encoder, tmp_path):
    resift.sample(toy, tmp_path / "set.jsonl", num_negatives=3, max_rank=8)
    options = {"model": encoder, "learning_rate": 3e-3, "batch_size": 4, "epochs": 1, "dev_depth": 8}
    from_file = resift.train(tmp_path / "set.jsonl", tmp_path / "a", dev=toy, **options)
    assert read_weights(from_file.output) == read_weights(train_tiny(tmp_path / "b", epochs=1).output)
    without_dev = resift.train(tmp_path / "set.jsonl", tmp_path / "c", **options)
    assert (without_dev.validation, without_dev.training_set.summary.queries) == ("held-out groups", 32)
    for extra, message in (({"num_queries": 3}, "already sampled"), ({"loss": "margin-mse"}, "teacher")):
        with pytest.raises(ResiftError, match=message):
            resift.train(tmp_path / "set.jsonl", tmp_path / "d", **options, **extra)


def test_a_collapse_is_reported_and_never_kept(train_tiny, trained, tmp_path):
    result = train_tiny(tmp_path / "out", model=trained.output, learning_rate=1.0, epochs=4)
    assert result.history.collapsed and "collapsed" in str(result)
    assert result.kept == "start" and read_weights(result.output) == read_weights(trained.output)


def test_a_collapse_with_nothing_to_keep_is_an_error(train_tiny, tmp_path):
    with pytest.raises(ResiftError, match="collapsed"):
        train_tiny(tmp_path / "out", learning_rate=1.0, epochs=4, validate_every=40)
    assert not any(tmp_path.iterdir())


def test_the_start_is_measured_at_its_own_length_and_kept_if_better(train_tiny, trained, tmp_path):
    result = train_tiny(tmp_path / "out", model=trained.output, max_length=12, long="truncate", epochs=1)
    assert result.scores["start"] == 1 > result.scores["trained"]
    assert "No checkpoint beat" in str(result) and read_weights(result.output) == read_weights(trained.output)
    lengths = [
        Reranker(path, precision="fp32").info.max_length
        for path in (result.output, result.output / "rejected")
    ]
    assert lengths == [40, 12]


KILL_AT_STEP_SCRIPT = """
import os, signal
from resift.cli.app import main
from resift.training import loop
from resift.training.trainer import Trainer
loop.SAVE_INTERVAL_SECONDS = 0
train_step = Trainer.train_step
def kill_or_train(self, step_index, groups):
    if step_index == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    return train_step(self, step_index, groups)
Trainer.train_step = kill_or_train
main()
"""


def test_a_killed_job_resumes_exactly(fork_server, toy, encoder, tmp_path):
    options = {"model": encoder, "learning_rate": 3e-3, "batch_size": 4, "epochs": 3, "validate_every": 13}
    options["threads"] = 1  # Sums depend on it, and earlier tests may have set this process's.
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = ["train", str(toy), "-o", str(tmp_path / "out"), *flags]
    assert fork_server.run_python("-c", KILL_AT_STEP_SCRIPT, *command).returncode == -9
    assert not (tmp_path / "out").exists()

    with pytest.raises(ResiftError, match="epochs was 3"):
        resift.train(toy, tmp_path / "out", **options | {"epochs": 4})
    changed = shutil.copytree(toy, tmp_path / "changed")
    (changed / "corpus.jsonl").write_text((toy / "corpus.jsonl").read_text().replace("wind", "salt"))
    with pytest.raises(ResiftError, match="the data has changed"):
        resift.train(changed, tmp_path / "out", **options)

    with pytest.raises(ResiftError, match="precision was 'fp32'"):
        resift.train(toy, tmp_path / "out", **options, precision="bf16")

    process = fork_server.run_python("-m", "resift", *command, "--json", "--overwrite")
    assert "Resuming after step 1" in process.stderr and json.loads(process.stdout)["steps"] == 30
    uninterrupted = resift.train(toy, tmp_path / "uninterrupted", **options)
    assert (tmp_path / "out" / "log.jsonl").read_text() == (uninterrupted.output / "log.jsonl").read_text()
    assert read_weights(tmp_path / "out") == read_weights(uninterrupted.output)


def test_nothing_is_replaced_without_overwrite(train_tiny, trained, tmp_path):
    for name in ("mine", "other.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("keep")
        for file_name in ("inputs.json", "training.json", "config.json"):
            (tmp_path / name / file_name).write_text("{}")
    for name in ("mine", "other"):
        with pytest.raises(ResiftError, match="would be lost"):
            train_tiny(tmp_path / name, overwrite=True)
    assert len(list(tmp_path.glob("*/notes.txt"))) == 2
    existing = shutil.copytree(trained.output, tmp_path / "existing")
    with pytest.raises(ResiftError, match="--overwrite"):
        train_tiny(existing)
    (existing / "set.jsonl").write_text("mine")
    with pytest.raises(ResiftError, match="would be lost"):
        train_tiny(existing, overwrite=True)
    (existing / "set.jsonl").unlink()
    (existing / ARTIFACT_DIRECTORY).mkdir()
    train_tiny(existing, overwrite=True, epochs=1)
    assert read_weights(existing) != read_weights(trained.output)


def test_two_jobs_cannot_share_an_output(train_tiny, tmp_path):
    with (
        lock_output(tmp_path / "out"),
        pytest.raises(ResiftError, match="Another process"),
    ):
        train_tiny(tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "hinge.*infonce"),
        ({"loss": "margin-mse"}, "--teacher"),
        ({"precision": "fp16"}, "cannot run in fp16"),
        ({"max_length": 4096}, "max_length=4096"),
        ({"merger": "transformer", "long": "max"}, "merger.*long='max'.*--long learned"),
        ({"learning_rate": float("nan")}, "learning_rate.*nan"),
        ({"measure": "ndgc"}, "ndgc"),
    ],
)
def test_bad_options_leave_nothing_behind(train_tiny, tmp_path, options, message):
    with pytest.raises(ResiftError, match=message):
        train_tiny(tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


def test_validations_come_each_epoch_and_at_most_2000_steps_apart():
    assert compute_schedule(17, TrainingOptions(epochs=3)) == (9, [3, 6, 9])
    assert compute_schedule(8 * 4001, TrainingOptions(epochs=1)) == (4001, [1334, 2668, 4001])


def test_the_learning_rate_warms_up_and_decays():
    assert [trainer.compute_learning_rate_factor(step, 6, 0.3) for step in range(6)] == [
        1 / 3,
        2 / 3,
        1,
        3 / 4,
        2 / 4,
        1 / 4,
    ]


def test_the_default_window_limit_is_that_of_scoring(trained):
    assert trained.settings["max_windows"] == 64


def test_columns_and_word_labels_apply_to_data_and_dev(encoder, tmp_path):
    for name, numbers in (("train", range(8)), ("dev", range(8, 11))):
        rows = [f"{number} code,{number} {text}" for number in numbers for text in ("safe,Exact", "lamp,Off")]
        (tmp_path / f"{name}.csv").write_text("\n".join(["need,offer,verdict", *rows]))
    options = {
        "columns": {"query": "need", "passage": "offer", "label": "verdict"},
        "label_map": {"Exact": 1, "Off": 0},
    }
    groups = resift.sample(tmp_path / "train.csv", **options).groups
    assert {(group.positive.text, group.negatives[0].text) for group in groups} == {
        (f"{number} safe", f"{number} lamp") for number in range(8)
    }
    result = resift.train(
        tmp_path / "train.csv", tmp_path / "out", dev=tmp_path / "dev.csv", model=encoder, epochs=1, **options
    )
    assert (result.training_set.groups, len(result.comparison.queries)) == (groups, 3)


FILE_SIZE_LIMIT_SCRIPT = """
import resource
from resift.cli.app import main
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
main()
"""


def test_a_file_size_limit_gives_one_message(fork_server, toy, encoder, tmp_path):
    arguments = "train", toy, "-o", tmp_path / "out", "--model", encoder
    process = fork_server.run_python("-c", FILE_SIZE_LIMIT_SCRIPT, *arguments)
    assert process.returncode == 2 and "Traceback" not in process.stderr
    assert process.stderr.count("File too large") == 1
    assert not any(tmp_path.iterdir())


def test_the_record_gives_the_precision_after_a_gradient_fallback(train_tiny, tmp_path, monkeypatch):
    def fall_back_to_fp32(model, options, device, bf16, allow_cpu):
        assert bf16
        return TrainingModule(model, options, device, "fp32")

    monkeypatch.setattr(trainer, "build_checked_module", fall_back_to_fp32)
    result = train_tiny(tmp_path / "out", precision="bf16", num_queries=4, epochs=1)
    settings = json.loads((result.output / "training.json").read_text())["settings"]
    assert (settings["device"], settings["precision"]) == ("cpu", "fp32")


def test_training_stops_early_and_saves_only_the_best_model(train_tiny, trained, tmp_path, monkeypatch):
    saved_names = []
    save_model = TrainingModule.save_model

    def record_save(module, directory):
        saved_names.append(directory.name)
        save_model(module, directory)

    monkeypatch.setattr(TrainingModule, "save_model", record_save)
    result = train_tiny(tmp_path / "out", model=trained.output, learning_rate=1e-6, epochs=9, patience=2)
    assert (len(result.history.losses), result.history.best.step) == (30, 10)
    assert "Stopped early" in str(result)
    assert saved_names == ["step-10"]


def test_an_insignificant_change_reports_the_required_number_of_queries(trained):
    """Differences of ±0.1 over 100 queries give a minimum detectable effect of 0.0284: 100 × 1.42² = 203."""

    def make_evaluation(values):
        return Evaluation({"nDCG@10": {f"q{index}": value for index, value in enumerate(values)}}, 1, [], [])

    stages = {"start": make_evaluation([0.5] * 100), "trained": make_evaluation([0.4, 0.6] * 50)}
    result = replace(trained, comparison=compare_stages(stages, 1))
    assert result.to_dict()["required_queries"] == 203 and "about 200" in str(result)
    assert trained.required_queries is None and "too few" not in str(trained)
