"""A real Dask scheduler and workers on 127.0.0.1. Each worker can read only its own temporary directory."""

import importlib
import itertools
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Client

ISOLATION_SCRIPT = """
import os, sys

def check_access(event, args):
    if event in ("open", "os.listdir", "os.scandir") and isinstance(args[0], str | os.PathLike):
        path = os.path.abspath(args[0])
        if path.startswith({hidden!r}) and not (path + os.sep).startswith({own!r} + os.sep):
            raise PermissionError(f"A worker read {{path}}")

sys.addaudithook(check_access)
"""
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.03)
    return result


class Cluster:
    def __init__(self, directory, hidden_directory, fork_server):
        self._fork_server = fork_server
        self._directory = directory
        self._hidden_directory = hidden_directory
        self._processes = []
        self.workers = {}
        file = directory / "scheduler.json"
        self.scheduler = self._start_process(directory, "scheduler", "--port", "0", "--scheduler-file", file)
        self.client = Client(scheduler_file=str(file), set_as_default=False, timeout=120)
        self.address = self.client.scheduler.address

    def add_workers(self, count=1, code="", options=("--memory-limit", "0")):
        """Start workers, which first run `code`, wait until they have joined, and return the last's path."""
        for _ in range(count):
            directory = self._directory / f"worker-{len(self._processes)}"
            directory.mkdir()
            script = ISOLATION_SCRIPT.format(hidden=str(self._hidden_directory), own=str(directory))
            (directory / "preload.py").write_text(script + code)
            flags = (
                "--nthreads",
                "1",
                "--no-nanny",
                "--name",
                directory.name,
                "--preload",
                "preload.py",
                *options,
            )
            self.workers[directory] = self._start_process(directory, "worker", self.address, *flags)
        self._wait_for_workers()
        return directory

    def kill_worker(self, directory):
        process = self.workers.pop(directory)
        process.kill()
        process.wait()
        self._wait_for_workers()

    @contextmanager
    def pause_workers(self, module_name, function_name, call_index=0):
        """Until the block ends, each current worker blocks after its call `call_index` of a function.

        Yields a function that lists the directories of the blocked workers.
        """

        def install_pause(dask_worker):
            module = importlib.import_module(module_name)
            function = getattr(module, function_name)
            call_indices = itertools.count()
            resumed = threading.Event()

            def call_and_pause(*args, **kwargs):
                result = function(*args, **kwargs)
                if next(call_indices) == call_index:
                    dask_worker.paused_directory = Path.cwd()
                    resumed.wait()
                return result

            setattr(module, function_name, call_and_pause)
            dask_worker.paused_directory = None
            dask_worker.pause_cleanup = ExitStack()
            dask_worker.pause_cleanup.callback(resumed.set)
            dask_worker.pause_cleanup.callback(setattr, module, function_name, function)

        def list_paused_workers():
            return list(
                filter(None, self.client.run(lambda dask_worker: dask_worker.paused_directory).values())
            )

        addresses = self.client.run(install_pause).keys()
        try:
            yield list_paused_workers
        finally:
            if survivors := list(addresses & self.client.nthreads().keys()):
                self.client.run(lambda dask_worker: dask_worker.pause_cleanup.close(), workers=survivors)

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

    def _wait_for_workers(self):
        wait_until(lambda: len(self.client.nthreads()) == len(self.workers))

    def _start_process(self, directory, *args):
        variables = {
            "RESIFT_CACHE": directory / "cache",
            "TMPDIR": directory,
            # The profiler samples every thread's stack 100 times per second.
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": False,
        }
        env = self._fork_server.get_environment() | {name: str(value) for name, value in variables.items()}
        command = [self._fork_server.python, "-m", "dask", *args, *LOOPBACK_FLAGS]
        with (directory / "log").open("w") as log:
            self._processes.append(subprocess.Popen(command, cwd=directory, env=env, stdout=log, stderr=log))
        return self._processes[-1]


@contextmanager
def start_cluster(tmp_path_factory, fork_server):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"), tmp_path_factory.getbasetemp(), fork_server)
    try:
        yield cluster
    finally:
        cluster.close()
