import sys
from subprocess import CompletedProcess

import pytest

from resift.cli.app import main
from resift.progress import log


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Like `cli`, but calls the entry point in this process, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)

    def call_main(*args):
        monkeypatch.setattr(sys, "argv", ["resift", *map(str, args)])
        monkeypatch.setattr(log, "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CompletedProcess(args, exit_info.value.code, *capsys.readouterr())

    level = log.level
    yield call_main
    log.setLevel(level)
