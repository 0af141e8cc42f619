"""Release 0.1.0 never validated on a variant of `dev`, so its jobs and studies must not start to."""

import json
import shutil
from pathlib import Path

import pytest
from toy import save_toy_collection

import resift
from resift.study.datasets import DatasetCache
from resift.study.plan import make_plan
from resift.study.spec import read_spec
from resift.training.migration import hide_dev_variants

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")


def test_only_the_variants_of_dev_are_hidden(tmp_path):
    names = ("train", "dev", "dev.small", "dev2", "devices", "test")
    collection = resift.load(save_toy_collection(tmp_path, dict.fromkeys(names, 2)), split="train")
    assert sorted(collection.splits) == sorted(names)
    assert sorted(hide_dev_variants(collection).splits) == ["dev", "devices", "test", "train"]


@pytest.mark.parametrize(("legacy_defaults", "split"), [(True, "train"), (False, "dev.small")])
def test_only_a_new_study_validates_on_a_variant_of_dev(tmp_path, legacy_defaults, split):
    data = save_toy_collection(tmp_path, {"train": 20, "dev.small": 5, "test": 5})
    spec = read_spec({"arms": [{"name": "only"}]}, data, RELEASE_DIRECTORY / "start")
    datasets = DatasetCache(legacy_defaults)
    [fold] = make_plan(spec, datasets).folds
    validation_ids = datasets.get_fold_datasets(fold).dev.queries.keys()
    assert validation_ids and validation_ids <= resift.load(data, split=split).qrels.keys()


def test_an_unfinished_job_does_not_take_a_variant_for_its_dev_split(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release"))
    Path("collection/qrels/dev.tsv").rename("collection/qrels/dev.small.tsv")
    options = json.loads(Path("expected.json").read_bytes())["training"]
    with pytest.raises(resift.ResiftError, match="the data has changed"):
        resift.train("collection", "stopped", **options)
    assert resift.train("collection", "stopped", overwrite=True, **options).validation == "dev"
