"""Files that earlier releases wrote (see store.py) must keep opening."""

import csv
import json
import logging
import shutil
from pathlib import Path

import pytest

import resift
from resift.cascade.store import load_cascade
from resift.data.trec import read_run
from resift.engines.native.backend import is_native_supported
from resift.models.training_queries import read_training_queries
from resift.sampling.groups import read_groups, write_groups

pytestmark = pytest.mark.usefixtures("release")


@pytest.fixture
def release(request, tmp_path, monkeypatch, caplog):
    """Works in a copy of a release's directory."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    caplog.set_level(logging.INFO, "resift")


def for_releases_with(name, releases="*"):
    """Runs the test for each release that stored this file, and that matches the pattern `releases`."""
    directories = sorted(path.parent for path in Path(__file__).parent.glob(f"{releases}/{name}"))
    assert directories, name
    return pytest.mark.parametrize(
        "release", directories, indirect=True, ids=lambda directory: directory.name
    )


def read_json(path):
    return json.loads(Path(path).read_bytes())


def list_keys(value, prefix=()):
    """The path to every key, at any depth."""
    if isinstance(value, list):
        return {key for item in value for key in list_keys(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {key for name, item in items for key in {(*prefix, name), *list_keys(item, (*prefix, name))}}


def run_pipeline(output):
    model = resift.Reranker("start", precision="fp32")
    return resift.run("collection", output, model=model, sweep_depth=True, fuse=True)


@for_releases_with("collection")
def test_a_collection_keeps_its_settings():
    collection = resift.load("collection")
    assert (collection.relevance_level, collection.language) == (2, "fr")
    assert collection.candidates.keys() == collection.qrels.keys()
    assert [len(hits) for hits in collection.candidates.values()] == [4] * 6


@for_releases_with("run.trec.json")
def test_a_run_record_keeps_its_keys():
    before = read_json("run.trec.json")
    run_pipeline("run.trec")
    after = read_json("run.trec.json")
    assert list_keys(before) <= list_keys(after)
    assert after["settings"]["model"]["fingerprint"] == before["settings"]["model"]["fingerprint"]


@for_releases_with("stopped.trec.partial")
def test_a_journal_is_read_and_its_run_finished(caplog):
    actual = run_pipeline("stopped.trec").run
    assert "the scores of 12 queries are saved" in caplog.text
    if read_json("run.trec.json")["resift"] == "0.1.0.dev0":  # Its journal keys are no longer valid.
        assert "the saved scores of 12 queries were not used" in caplog.text
    assert actual == {
        query_id: pytest.approx(hits, abs=1e-2) for query_id, hits in read_run(Path("run.trec")).items()
    }
    assert not Path("stopped.trec.partial").exists()


@for_releases_with("groups.jsonl")
def test_groups_are_read_whole_and_train():
    groups = read_groups(Path("groups.jsonl"))
    write_groups(groups, Path("again.jsonl"))
    assert Path("again.jsonl").read_text() == Path("groups.jsonl").read_text()
    result = resift.train("groups.jsonl", "out", model="start", dev="collection", loss="margin-mse", epochs=1)
    assert list(result.training_set.groups) == groups


@for_releases_with("trained")
@pytest.mark.parametrize("engine", ["native", "openvino", "torch"])
def test_a_model_keeps_its_length_merger_and_logits(engine):
    if engine == "native" and not is_native_supported():
        pytest.skip("The native engine does not support this CPU.")
    ranker = resift.Reranker("trained", precision="fp32", engine=engine)
    expected = read_json("expected.json")
    assert (ranker.info.max_length, ranker.info.long) == (24, "learned")
    assert ranker.logits(list(map(tuple, expected["pairs"]))) == pytest.approx(expected["logits"], abs=1e-4)


@for_releases_with("trained")
def test_a_model_trains_on_and_its_record_keeps_its_keys():
    before = read_json("trained/training.json")
    options = read_json("expected.json")["training"]
    shutil.copytree("trained", "earlier")
    resift.train("collection", "trained", overwrite=True, **options | {"model": "earlier"})
    assert list_keys(before) <= list_keys(read_json("trained/training.json"))
    assert read_json("trained/config.json")["resift"] == read_json("earlier/config.json")["resift"]


@for_releases_with("trained", "0.[!1]*")
def test_a_model_keeps_its_training_queries():
    queries = read_training_queries(Path("trained"))
    train, dev, test = (resift.load("collection", split=x).queries.values() for x in ("train", "dev", "test"))
    assert all(map(queries.was_trained_on, train)) and all(text in queries for text in dev)
    assert not any(text in queries for text in test)


@for_releases_with("compressed")
@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_a_compressed_model_keeps_its_logits(engine):
    expected = read_json("compressed.json")
    logits = resift.Reranker("compressed", precision="fp32", engine=engine).logits(
        map(tuple, expected["pairs"])
    )
    assert logits == pytest.approx(expected["logits"], abs=1e-4)


@for_releases_with("stopped.partial")
def test_an_unfinished_job_resumes(caplog):
    expected = read_json("expected.json")
    result = resift.train("collection", "stopped", **expected["training"])
    assert "Resuming after step 3 of 6" in caplog.text
    assert result.history.losses == pytest.approx(expected["losses"], abs=1e-4)


@for_releases_with("study")
def test_a_study_runs_no_trial_again_and_gives_the_same_tables():
    def parse_cell(text):
        try:
            return round(float(text), 9)
        except ValueError:
            return text

    def read_tables():
        """The margin across seeds changed after 0.1.0, and so did the wording of verdicts."""
        return {
            file: [
                {
                    name: parse_cell(
                        text.partition(" (")[0].replace("not detected", "no significant difference")
                    )
                    for name, text in row.items()
                    if name not in ("Low", "High")
                }
                for row in csv.DictReader(file.read_text().splitlines())
            ]
            for file in Path("study").glob("*.csv")
        }

    def read_intervals():
        files = sorted(Path("study").glob("*.csv"))
        rows = (row for file in files for row in csv.DictReader(file.read_text().splitlines()))
        return [(parse_cell(row["Low"]), parse_cell(row["High"])) for row in rows if "Low" in row]

    def read_trials():
        return {file: file.read_bytes() for file in Path("study/trials").iterdir()}

    before = read_tables(), read_trials()
    stored_intervals = read_intervals()
    assert [len(part) for part in before] == [4, 7]
    for file in before[0]:
        file.unlink()
    assert not resift.run_study("spec.toml", "study").failures
    assert (read_tables(), read_trials()) == before
    for (low, high), (stored_low, stored_high) in zip(read_intervals(), stored_intervals, strict=True):
        assert stored_low - low == pytest.approx(high - stored_high, abs=1e-8)
        assert low <= stored_low


@for_releases_with("cascade.json")
def test_a_cascade_is_found_and_stops_the_same_candidates(monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(Path.cwd()))  # 0.1.0 stored its cascade in the cache.
    ranker = resift.Reranker("start", precision="fp32")
    expected = read_json("cascade.json")
    assert load_cascade(ranker.info).to_dict() == expected["fitted"]
    hits = ranker.rerank(expected["query"], expected["texts"], 3, cascade=True)
    assert [hit.index for hit in hits] == expected["found"]


@for_releases_with("stopped-study")
def test_an_unfinished_study_resumes_its_trial(caplog):
    assert not resift.run_study("spec.toml", "stopped-study").failures
    assert "3 trials are done already" in caplog.text
    assert "Resuming after step 2" in caplog.text
    trial_names = [
        {file.name for file in Path(name, "trials").iterdir()} for name in ("study", "stopped-study")
    ]
    assert trial_names[0] == trial_names[1]


def read_max_windows(study_directory):
    outcomes = [read_json(file)["outcome"] for file in Path(study_directory, "trials").iterdir()]
    return sorted(outcome["settings"]["max_windows"] for outcome in outcomes if outcome["steps"])


@for_releases_with("stopped-study", "0.1.*")
def test_a_study_keeps_its_window_limit_until_it_is_overwritten():
    for _ in range(2):
        resift.run_study("spec.toml", "stopped-study")
        assert read_max_windows("stopped-study") == [8] * 4
    assert "7 trials to run" in str(
        resift.run_study("spec.toml", "stopped-study", overwrite=True, dry_run=True)
    )
    resift.run_study("spec.toml", "stopped-study", overwrite=True)
    assert read_max_windows("stopped-study") == [8] * 4 + [64] * 4
    assert "0 trials to run" in str(resift.run_study("spec.toml", "stopped-study", dry_run=True))


@for_releases_with("stopped.partial", "0.1.*")
@pytest.mark.parametrize(("epochs", "expected"), [(2, 8), (1, 64)])
def test_an_unfinished_job_keeps_its_window_limit_unless_it_is_discarded(epochs, expected):
    options = read_json("expected.json")["training"] | {"epochs": epochs}
    assert (
        resift.train("collection", "stopped", overwrite=True, **options).settings["max_windows"] == expected
    )
