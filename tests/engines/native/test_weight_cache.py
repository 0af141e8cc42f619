import os

import numpy as np
import pytest
from tiny import make_random_pairs

from resift import Reranker
from resift.engines.native import ops, weight_cache

PAIRS = make_random_pairs()


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path))
    return tmp_path / "weights"


def compute_logits(model):
    return Reranker(model, engine="native", precision="int8").logits(PAIRS)


def test_cached_weights_give_equal_logits_and_a_damaged_file_is_replaced(tiny_model, directory, monkeypatch):
    expected = compute_logits(tiny_model)
    [file] = directory.glob("*.npz")
    assert directory.stat().st_mode & 0o777 == 0o700
    content = file.read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + bytes(999) + content[middle + 999 :]):
        file.write_bytes(damaged)
        np.testing.assert_array_equal(compute_logits(tiny_model), expected)
        assert file.read_bytes() != damaged
    monkeypatch.setattr(ops.TracingOps, "fit_transform", None)
    np.testing.assert_array_equal(compute_logits(tiny_model), expected)


def test_only_the_most_recently_used_entries_are_kept(tiny_model, directory):
    directory.mkdir()
    old_files = [directory / f"{index:032}.npz" for index in range(weight_cache.MAX_ENTRY_COUNT)]
    for age, file in enumerate(old_files, 1):
        file.touch()
        os.utime(file, (0, file.stat().st_mtime - age))
    compute_logits(tiny_model)
    assert [file for file in old_files if not file.exists()] == old_files[-1:]
    assert len(list(directory.glob("*.npz"))) == weight_cache.MAX_ENTRY_COUNT
