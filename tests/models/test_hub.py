"""The network and file system effects of loading and scoring."""

import os
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants

AUDITED_SCRIPT = """
import os, sys
events = []
sys.addaudithook(lambda event, _: event.startswith(("socket.connect", "socket.get")) and events.append(event))
import resift
assert "numpy" not in sys.modules
original_environment = dict(os.environ)
assert resift.Reranker(device="cpu", max_length=32).rerank("tea", ["green tea"])[0].score > 0
assert not events, events
assert dict(os.environ) == original_environment
assert not {"torch", "transformers"} & set(sys.modules)
"""


@pytest.fixture
def closed_port():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def test_a_cached_model_opens_no_connection_and_writes_only_to_the_cache(minilm, tmp_path, closed_port):
    # OpenVINO's telemetry switches itself off where CI is set, so start from an empty environment.
    env = {
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "RESIFT_CACHE": str(tmp_path / "cache"),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_ENDPOINT": closed_port,
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    process = subprocess.run(
        [sys.executable, "-c", AUDITED_SCRIPT], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_the_hub_only_an_uncached_name_fails(cli, minilm, closed_port, offline):
    env = {**os.environ, "HF_HUB_OFFLINE": offline, "HF_ENDPOINT": closed_port}
    assert cli("info", "--precision", "fp32", env=env).returncode == 0
    process = cli("info", "--model", "nobody/nothing", env=env)
    assert process.returncode == 2
    (line,) = process.stderr.splitlines()
    assert "'nobody/nothing' is not a directory, is not cached" in line
    assert ("Unset HF_HUB_OFFLINE" if offline == "1" else "Connection refused") in line
