import os
import subprocess
import sys

import pytest
from tiny import save_tiny_model


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """The directory of a random BERT that is wide enough for `auto` to try int8."""
    directory = tmp_path_factory.mktemp("wide")
    return save_tiny_model(directory, "bert", noise=0.02, hidden_size=128, num_hidden_layers=2)


@pytest.fixture(scope="session")
def run_script():
    """Runs Python source in a subprocess, asserts that it exits with 0, and returns its stdout."""

    def run_python(source, *arguments, **environment):
        command = [sys.executable, "-X", "faulthandler", "-c", source, *map(str, arguments)]
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=120, env=os.environ | environment, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_python
