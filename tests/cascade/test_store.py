"""A fitted cascade is stored with its model, is not silently replaced, and survives a cleared cache."""

import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny import make_random_pairs
from typer.testing import CliRunner

import resift
from resift import Reranker, ResiftError
from resift.cascade.policy import Cascade
from resift.cascade.store import get_artifact, load_cascade, migrate_cached_cascades, save_cascade
from resift.cli.app import app
from resift.outputs import lock_output

RELEASE = Path(__file__).parents[1] / "formats/0.1.0"
EXPECTED = json.loads((RELEASE / "cascade.json").read_text())["fitted"]
CASCADE = Cascade("data", 20, 10, 0.9, [1], [], np.ones((1, 3), np.float32))


@pytest.fixture
def reranker(tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RESIFT_DATA", str(tmp_path / "data"))
    return Reranker(shutil.copytree(RELEASE / "start", tmp_path / "model"), precision="fp32")


@pytest.fixture
def table(tmp_path):
    """20 queries in each of two splits, under column names that must be mapped."""
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["a", "b", "rank", "split"])
        for index in range(40):
            for rank, (_, text) in enumerate(make_random_pairs([6] * 4, seed=index), 1):
                writer.writerow([f"{index} code", text, rank, "valid" if index % 2 else "test"])
    return tmp_path / "pairs.csv"


def deny_writes(monkeypatch, directory):
    """File permissions do not apply to root."""
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: not Path(path).is_relative_to(directory) and access(path, mode)
    )


def test_a_cascade_is_copied_with_its_model_and_replaced_only_with_overwrite(reranker, table, tmp_path):
    options = {"model": reranker, "columns": {"query": "a", "passage": "b"}}
    cascade = resift.calibrate(table, **options)
    assert "(dev)" in cascade.data
    shutil.rmtree(tmp_path / "cache")
    copy = Reranker(shutil.copytree(tmp_path / "model", tmp_path / "copy"), precision="fp32")
    assert copy.info.fingerprint == reranker.info.fingerprint
    assert copy.cascade.to_dict() == cascade.to_dict()
    assert not (tmp_path / "data").exists()

    with pytest.raises(ResiftError, match=r"already has a cascade.*--overwrite"):
        resift.calibrate(table, keep=0.6, **options)
    with (
        lock_output(get_artifact(reranker.info).get_output_path()),
        pytest.raises(ResiftError, match="Another"),
    ):
        resift.calibrate(table, keep=0.6, overwrite=True, **options)
    assert load_cascade(reranker.info).keep == 0.95
    flags = "--column query=a --column passage=b --keep 0.6 --precision fp32 --overwrite".split()  # noqa: SIM905
    result = CliRunner().invoke(app, ["calibrate", str(table), "--model", reranker.info.model, *flags])
    assert result.exit_code == 0, result.output
    assert load_cascade(reranker.info).keep == 0.6
    assert len(list((tmp_path / "model/resift").iterdir())) == 1


def test_a_hub_model_uses_the_data_directory(reranker, tmp_path):
    snapshot = tmp_path / "hub/models--owner--model/snapshots/abc"
    snapshot.mkdir(parents=True)
    for model in ("owner/model", str(snapshot)):
        info = replace(reranker.info, model=model)
        assert save_cascade(CASCADE, info).parent == tmp_path / "data/artifacts"
        assert load_cascade(info).to_dict() == CASCADE.to_dict()


def test_a_read_only_model_is_read_and_overridden_in_the_data_directory(reranker, tmp_path, monkeypatch):
    save_cascade(CASCADE, reranker.info)
    deny_writes(monkeypatch, tmp_path / "model")
    assert load_cascade(reranker.info).keep == 0.9
    assert save_cascade(replace(CASCADE, keep=0.7), reranker.info).parent == tmp_path / "data/artifacts"
    assert load_cascade(reranker.info).keep == 0.7
    deny_writes(monkeypatch, tmp_path)
    with pytest.raises(ResiftError, match="RESIFT_DATA"):
        save_cascade(CASCADE, reranker.info)


@pytest.mark.parametrize("migration", ["on use", "all", "on any load"])
def test_a_cascade_that_0_1_0_cached_survives_a_cleared_cache(reranker, tmp_path, migration):
    shutil.copytree(RELEASE / "cascade", tmp_path / "cache/cascade")
    if migration == "on use":
        assert load_cascade(reranker.info).to_dict() == EXPECTED
    elif migration == "all":
        assert [migrate_cached_cascades(), migrate_cached_cascades()] == [1, 0]
    else:
        Reranker(RELEASE / "trained", precision="fp32")
    shutil.rmtree(tmp_path / "cache")
    assert load_cascade(reranker.info).to_dict() == EXPECTED


def test_a_migrated_cascade_does_not_hide_a_newer_one(reranker, tmp_path, monkeypatch):
    save_cascade(CASCADE, reranker.info)
    shutil.copytree(RELEASE / "cascade", tmp_path / "cache/cascade")
    assert migrate_cached_cascades() == 1
    deny_writes(monkeypatch, tmp_path / "model")
    assert load_cascade(reranker.info).to_dict() == CASCADE.to_dict()


def test_a_cached_cascade_is_read_where_nothing_is_writable(reranker, tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "cascade", tmp_path / "cache/cascade")
    deny_writes(monkeypatch, tmp_path)
    assert Reranker(tmp_path / "model", precision="fp32").cascade.to_dict() == EXPECTED
    with pytest.raises(ResiftError, match="RESIFT_DATA"):
        migrate_cached_cascades()


def test_a_damaged_or_newer_file_is_named(reranker):
    path = get_artifact(reranker.info).write(CASCADE.to_dict() | {"version": 2}, {"probes": CASCADE.probes})
    with pytest.raises(ResiftError, match=f"{path.name} has format version 2.*Upgrade"):
        load_cascade(reranker.info)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ResiftError, match=f"{path.name} is damaged.*--overwrite"):
        load_cascade(reranker.info)
