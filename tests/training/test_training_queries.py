"""A model stores its training queries, and no validation counts those of the starting model."""

import hashlib
import json
import shutil

import pytest
from toy import save_toy_collection

import resift
from resift import ResiftError
from resift.models.training_queries import (
    TRAINING_QUERIES_FILE,
    TrainingQueries,
    hash_queries,
    hash_query,
    read_training_queries,
    write_training_queries,
)


def hash_toy_queries(start, stop):
    return hash_queries(f"{number} code" for number in range(start, stop))


def copy_with_training_queries(model, directory, train_hashes):
    write_training_queries(TrainingQueries(train_hashes), shutil.copytree(model, directory))
    return directory


def test_the_hash_ignores_case_spacing_and_unicode_form():
    expected = hashlib.sha256("café fine".encode()).hexdigest()[:16]
    assert hash_query("café fine") == hash_query(" CAFE\u0301\t\ufb01ne\n") == expected
    assert len(hash_queries(["café", "cafe", "\ud800"])) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2}', "Upgrade resift"),
        ('{"version": 1, "train": "ab", "validation": []}', "lists of strings"),
        ('{"version": 1, "tra', "cannot be read"),
    ],
)
def test_an_unreadable_file_is_an_error(tmp_path, content, message):
    (tmp_path / TRAINING_QUERIES_FILE).write_text(content)
    with pytest.raises(ResiftError, match=message):
        read_training_queries(tmp_path)


def test_a_model_stores_its_training_and_validation_queries(trained):
    assert json.loads((trained.output / "training_queries.json").read_text()) == {
        "version": 1,
        "train": sorted(hash_toy_queries(100, 140)),
        "validation": sorted(hash_toy_queries(140, 152)),
    }
    queries = read_training_queries(trained.output)
    assert [text in queries for text in ("100  CODE", "140 code", "152 code")] == [True, True, False]


def test_a_model_trained_from_a_sample_file_inherits_the_queries_of_its_start(toy, encoder, tmp_path):
    start = copy_with_training_queries(encoder, tmp_path / "start", hash_queries(["earlier query"]))
    groups = resift.sample(toy, tmp_path / "set.jsonl", num_queries=10, num_negatives=1).groups
    result = resift.train(tmp_path / "set.jsonl", tmp_path / "out", model=start, epochs=1)
    queries = read_training_queries(result.output)
    assert (len(queries.train_hashes), len(queries.validation_hashes)) == (9, 2)
    assert all(text in queries for text in ["earlier query", *(group.query for group in groups)])


def test_sampled_queries_are_not_measured_in_a_renamed_copy(toy, encoder, tmp_path):
    groups = resift.sample(toy, tmp_path / "set.jsonl", num_queries=10, num_negatives=1).groups
    model = resift.train(tmp_path / "set.jsonl", tmp_path / "model", model=encoder, epochs=1).output
    # The toy collection's training queries, with another collection name, split and ids.
    data = save_toy_collection(tmp_path / "renamed", {"test": 40})
    for path in (data / "queries.jsonl", data / "qrels/test.tsv"):
        path.write_text(path.read_text().replace("q1", "copy1"))
    sampled_texts = {group.query for group in groups}
    expected = {f"copy{number}" for number in range(100, 140) if f"{number} code" not in sampled_texts}

    output = tmp_path / "out.trec"
    result = resift.run(data, output, model=resift.Reranker(model, precision="fp32"), depth=2)
    assert (len(result.run), len(expected)) == (40, 30)
    assert set(result.comparison.queries) == expected
    assert set(resift.compare(data, [result.first_stage, output], "RR").queries) == expected


def test_only_the_rejected_checkpoint_stores_the_new_training_queries(train_tiny, trained, tmp_path):
    start = copy_with_training_queries(trained.output, tmp_path / "start", hash_queries(["earlier query"]))
    result = train_tiny(tmp_path / "out", model=start, max_length=12, long="truncate", epochs=1)
    assert result.kept == "start"
    kept = read_training_queries(result.output)
    assert kept == TrainingQueries(hash_queries(["earlier query"]), hash_toy_queries(140, 152))
    rejected = read_training_queries(result.output / "rejected")
    assert rejected == kept | TrainingQueries(hash_toy_queries(100, 140))


@pytest.mark.parametrize(
    ("start_range", "expected_source", "expected_range"),
    [((100, 148), "dev", (148, 152)), ((108, 152), "held-out", (100, 108))],
)
def test_validation_leaves_out_the_training_queries_of_the_start(
    train_tiny, encoder, tmp_path, start_range, expected_source, expected_range
):
    start = copy_with_training_queries(encoder, tmp_path / "start", hash_toy_queries(*start_range))
    result = train_tiny(tmp_path / "out", model=start, epochs=1, num_queries=4)
    assert result.validation == expected_source
    assert set(result.comparison.queries) == {f"q{number}" for number in range(*expected_range)}


def test_a_start_that_was_trained_on_every_query_cannot_be_validated(train_tiny, trained, tmp_path):
    data = save_toy_collection(tmp_path / "data", {"train": 40})
    resift.sample(data, tmp_path / "set.jsonl")
    for source, dev in (
        (data, None),
        (data, data),
        (tmp_path / "set.jsonl", None),
        (tmp_path / "set.jsonl", data),
    ):
        with pytest.raises(ResiftError, match="starting model was trained on every query"):
            resift.train(source, tmp_path / "out", model=trained.output, dev=dev)
