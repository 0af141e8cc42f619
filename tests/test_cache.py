"""Cache permissions, eviction and `resift cache`."""

import json
import os
import shutil
import stat
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

import resift
from resift.cache import (
    create_temporary_entry,
    get_cache_directory,
    list_entries,
    lock_cache_entry,
    mark_entry_used,
)
from resift.cli.app import app
from resift.retrieval.bm25 import open_index

KEY = "0123456789abcdef" * 2


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
    previous_umask = os.umask(0o022)
    yield tmp_path / "cache"
    os.umask(previous_umask)


def write_file(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def set_age(path, days):
    os.utime(path, (time.time() - days * 86_400,) * 2)


def run_cache_command(*flags):
    result = CliRunner().invoke(app, ["cache", *flags], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_user_text_is_private_and_precision_checks_are_readable_by_other_users(cache_home, toy):
    resift.retrieve(toy)
    assert get_mode(cache_home / "bm25") == get_mode(get_cache_directory("texts")) == 0o700
    assert get_mode(cache_home) == get_mode(get_cache_directory("precision")) == 0o755


def test_previous_release_entries_are_made_private_or_removed(cache_home):
    index_file = write_file(cache_home / "bm25" / KEY / ".managed.json")
    worker_file = write_file(cache_home / "parcels" / KEY / "exams.json")
    get_cache_directory("precision")
    assert get_mode(cache_home / "bm25") == 0o700
    assert index_file.exists() and not worker_file.exists()


@pytest.mark.parametrize(("days", "expected_count"), [(29, 1), (31, 0)])
def test_index_is_evicted_after_30_days_without_use(cache_home, toy, days, expected_count):
    resift.retrieve(toy)
    set_age(list_entries("bm25")[0].path, days)
    set_age(precision_file := write_file(cache_home / "precision" / f"{KEY}.npz"), 1000)
    get_cache_directory("texts")
    assert len(list_entries("bm25")) == expected_count
    assert precision_file.exists()


def test_kernels_of_older_versions_are_evicted_once_newer_ones_are_used(cache_home):
    old_kernel, current_kernel = (
        write_file(cache_home / "kernels" / f"{key}.kernel") for key in (KEY, KEY[::-1])
    )
    set_age(old_kernel, 400)
    set_age(current_kernel, 390)
    get_cache_directory("texts")
    assert old_kernel.exists() and current_kernel.exists(), "an idle container image keeps its kernels"
    mark_entry_used(current_kernel)
    get_cache_directory("texts")
    assert list(old_kernel.parent.iterdir()) == [current_kernel]
    assert get_mode(current_kernel.parent) == 0o755


def test_locking_an_entry_restarts_its_retention_period(cache_home):
    set_age(write_file(cache_home / "bm25" / KEY / ".managed.json").parent, 29)
    with lock_cache_entry("bm25", KEY) as path:
        pass
    assert path.stat().st_mtime > time.time() - 86_400


@pytest.mark.parametrize(
    ("kind", "suffix"), [("precision", "npz"), ("kernels", "kernel"), ("snapshots", "verified")]
)
def test_listing_shows_kind_count_size_and_path_until_cleared(cache_home, kind, suffix):
    assert "is empty" in run_cache_command() and not cache_home.exists()
    for key in (KEY, KEY[::-1]):
        write_file(cache_home / kind / f"{key}.{suffix}", "x" * 20_000)
    path = str(cache_home / kind)
    assert json.loads(run_cache_command("--json"))["kinds"] == [
        {"kind": kind, "entries": 2, "bytes": 40_000, "path": path}
    ]
    assert run_cache_command().splitlines()[2].split() == [kind, path, "2", "0.04"]
    assert "is empty" in run_cache_command("--clear") and not any((cache_home / kind).iterdir())


def test_clearing_removes_only_what_resift_created(cache_home, toy, tmp_path):
    resift.retrieve(toy)
    write_file(cache_home / "precision" / f"{KEY}.npz")
    names = ["notes.txt", "bm25/run.trec", f"bm25/{KEY}/notes.txt", f"trials/{KEY}/params.json"]
    user_files = [write_file(cache_home / name) for name in [*names, "precision/mine.npz", "assets/a.png"]]
    link_target = write_file(tmp_path / "elsewhere" / ".managed.json")
    (cache_home / "bm25" / KEY[::-1]).symlink_to(link_target.parent)
    assert json.loads(run_cache_command("--clear", "--json"))["kinds"] == []
    assert {path for path in cache_home.rglob("*") if path.is_file()} == set(user_files)
    assert link_target.exists() and get_mode(cache_home / "assets") == 0o755


def test_clearing_skips_locked_entries(cache_home):
    def generate_passages():
        yield "a", "red kite"
        run_cache_command("--clear")
        yield "b", "green tea"

    with create_temporary_entry("assets") as directory:
        index = open_index(generate_passages(), "corpus", 0, "en")
        run_cache_command("--clear")
        assert directory.is_dir() and not list_entries("bm25")
        assert list(index.search("kite", 10)) == ["a"] and index.passages({"b"}) == {"b": "green tea"}
    assert not any(directory.parent.iterdir())


def test_clearing_migrates_the_cascades_of_the_previous_release(cache_home, tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_DATA", str(tmp_path / "data"))
    stored = Path(__file__).parent / "formats/0.1.0/cascade"
    shutil.copytree(stored, cache_home / "cascade")
    run_cache_command("--clear")
    migrated_files = [path.read_bytes() for path in (tmp_path / "data").rglob("*.npz")]
    assert migrated_files == [path.read_bytes() for path in stored.glob("*.npz")] != []
