"""Starts Python processes by forking one that has imported torch, transformers and scipy.

Those imports take about 8 seconds per process. A forked process imports resift itself, and has its own
arguments, environment, working directory, standard streams and exit status. It inherits the server's hash
seed, resource limits and imported libraries, and skips interpreter finalization after its `atexit` handlers:
a test of any of those must use `sys.executable`.
"""

import os
import shlex
import socket
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

CONSOLE_SCRIPTS = ("resift", "torchrun", "accelerate")


@dataclass(frozen=True)
class ForkServer:
    directory: Path

    @property
    def python(self):
        """An executable that takes the arguments of `python`."""
        return str(self.directory / "bin/python")

    @property
    def hub_cache(self):
        return self.directory / "hub"

    def get_environment(self):
        """`os.environ` with an offline hub cache, and with `python` and `CONSOLE_SCRIPTS` forked."""
        return os.environ | {
            "PATH": os.pathsep.join([str(self.directory / "bin"), os.environ["PATH"]]),
            "PYTHON_EXEC": self.python,  # torchrun starts its workers with it.
            "HF_HUB_CACHE": str(self.hub_cache),
            "HF_HUB_OFFLINE": "1",
        }

    def run_python(self, *args):
        command = [self.python, *map(str, args)]
        return subprocess.run(
            command, env=self.get_environment(), capture_output=True, text=True, check=False, timeout=600
        )


def write_executable(path, command):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    path.chmod(0o700)


@contextmanager
def start_fork_server():
    # pytest's temporary directories can exceed the maximum length of a socket's path.
    with TemporaryDirectory() as directory:
        server = ForkServer(Path(directory))
        address = server.directory / "socket"
        (server.directory / "bin").mkdir()
        client_command = [sys.executable, "-IS", Path(__file__).with_name("client.py"), address]
        write_executable(Path(server.python), client_command)
        for name in CONSOLE_SCRIPTS:
            script = Path(sysconfig.get_path("scripts"), name)
            write_executable(server.directory / "bin" / name, [*client_command, script])
        with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
            process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("server.py"), str(listener.fileno())],
                env=server.get_environment() | {"PYTHONPATH": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,  # A child's sys.stdout must not assume that it can seek.
                pass_fds=[listener.fileno()],
            )
        with process:  # The server exits when its stdin is closed.
            yield server
