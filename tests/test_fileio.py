"""Failed writes: a full disk, a quota and a file size limit."""

import errno
import os
import resource
from functools import partial
from pathlib import Path

import pytest

import resift
from resift.fileio import report_storage_limits


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EFBIG])
@pytest.mark.parametrize("masked", [False, True])
def test_storage_limit_becomes_an_os_error_with_the_path(code, masked):
    with (
        pytest.raises(OSError) as raised,
        report_storage_limits(Path("outer")),
        report_storage_limits(Path("output")),
    ):
        try:
            raise ValueError(f"I/O error: {os.strerror(code)} (os error {code})")
        finally:
            if masked:
                raise RuntimeError("The cleanup failed")
    assert (raised.value.errno, raised.value.filename) == (code, "output")


def test_other_errors_are_unchanged():
    with pytest.raises(KeyError), report_storage_limits(Path("output")):
        raise KeyError("name")


@pytest.mark.parametrize(
    ("command", "cached_index"), [("retrieve", False), ("retrieve", True), ("run", True), ("train", True)]
)
def test_file_size_limit_gives_one_message(cli, toy, tiny_model, tmp_path, command, cached_index):
    resift.retrieve(toy)
    environment = os.environ | ({} if cached_index else {"RESIFT_CACHE": str(tmp_path / "cache")})
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    flags = [] if command == "retrieve" else ["--model", tiny_model, "--precision", "fp32"]
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1024, 1024))
    result = cli(command, toy, "-o", tmp_path / "output", *flags, env=environment, preexec_fn=set_limit)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count("error:") == 1 and "File too large: '/" in result.stderr, result.stderr
    assert not (tmp_path / "output").exists()
