"""`server.py FD` imports the slow libraries, and forks a process for each client of the listening socket."""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
import types
from contextlib import suppress
from pathlib import Path

PRELOADED_MODULES = (
    "numpy.random",
    "torch.distributed.run",
    "accelerate.commands.accelerate_cli",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "matplotlib.figure",
    "scipy.stats",
)
IMPORT_TIME_PREFIXES = ("HF_HUB_", "HF_ENDPOINT", "TRANSFORMERS_", "OMP_", "OPENBLAS_")
"""The preloaded modules have read the environment variables that start with these."""

exit_status = 1


def accept_client(listener):
    """Return a client's connection in a forked child. The parent serves until its stdin is closed."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [], 0.2)[0]:
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        with suppress(BlockingIOError):
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                connection.setblocking(True)
                return connection
            connection.close()
    os._exit(0)


def supervise_process(process_id, connection):
    """Forward the client's signals, and report the exit code. A disconnect kills the process."""

    def forward_signals():
        with suppress(OSError):
            while message := connection.recv(1):
                os.kill(process_id, message[0])
        with suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGKILL)

    threading.Thread(target=forward_signals).start()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d\n" % exit_code)
    os.killpg(0, signal.SIGKILL)  # This process, and any descendant that is still running.


def select_import_time_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(IMPORT_TIME_PREFIXES)}


def run_python(arguments, environment):
    """Like `python ARGUMENTS`. Other interpreter options, or other import-time variables, need an exec."""
    first, *rest = arguments[1:] if arguments[0] == "-u" else arguments
    has_options = first.startswith("-") and first not in ("-c", "-m")
    if has_options or select_import_time_variables(environment) != select_import_time_variables(os.environ):
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    sys.stdout.reconfigure(line_buffering=True)
    main_directory = Path.cwd() if first in ("-c", "-m") else Path(first).resolve().parent
    sys.path[:0] = filter(None, [str(main_directory), *environment.get("PYTHONPATH", "").split(os.pathsep)])
    if first == "-c":
        sys.argv = ["-c", *rest[1:]]
        module = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(module))
    elif first == "-m":
        sys.argv = rest.copy()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [first, *rest]
        runpy.run_path(str(Path(first).absolute()), run_name="__main__")


def exit_without_finalization():
    """Finalizing the preloaded modules would take a second."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(exit_status)


def main():
    global exit_status
    atexit.register(exit_without_finalization)  # The first handler to be registered runs last.
    gc.disable()
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # A collection in a child would copy every page that it visits.
    gc.enable()

    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)
    with accept_client(listener) as connection:
        size, descriptors, *_ = socket.recv_fds(connection, 4, 3)
        arguments, environment, directory = json.loads(
            connection.recv(int.from_bytes(size), socket.MSG_WAITALL)
        )
        os.setsid()
        if process_id := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            supervise_process(process_id, connection)
    for target, descriptor in enumerate(descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.chdir(directory)
    try:
        run_python(arguments, environment)
        exit_status = 0
    except SystemExit as error:
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


main()
