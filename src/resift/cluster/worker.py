"""The worker's side of a task."""

import os
import pickle
import socket
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from resift.cluster.assets import AssetFiles, release_asset, store_asset, stored_assets
from resift.engines.hardware import get_usable_cpu_count
from resift.errors import ResiftError
from resift.version import __version__

ASSET_IDLE_TIMEOUT = 5.0
"""Seconds without use after which a worker releases an asset that was attached to a task.

An `Executor` cannot address a worker, so the driver cannot tell each one that the job has ended.
"""

# One task at a time per process: each uses all of its cores, and training seeds a global generator.
_task_lock = threading.Lock()
_thread_count: ContextVar[int | None] = ContextVar("thread_count", default=None)
_idle_timers: dict[str, threading.Timer] = {}


class ClusterError(ResiftError):
    """A failure of the workers or the scheduler, which ends the job, as opposed to a failure of one task."""


class TaskResponse(NamedTuple):
    worker_name: str
    result: Any = None
    missing_keys: tuple[str, ...] = ()
    """If not empty, the task did not run, because the worker lacks these assets."""


def run_serialized_task(
    driver_version: str,
    payload: bytes,
    asset_keys: list[str],
    attachments: dict[str, AssetFiles],
    thread_count: int | None = None,
    worker_name: str | None = None,
) -> TaskResponse:
    """Every release must accept these arguments, so that it can report a version mismatch."""
    worker_name = worker_name or f"{socket.gethostname()}, process {os.getpid()}"
    check_version(driver_version, worker_name)
    with _task_lock:
        _thread_count.set(thread_count and min(thread_count, get_usable_cpu_count()))
        try:
            for key, files in attachments.items():
                store_asset(key, files)
            if missing_keys := tuple(key for key in asset_keys if key not in stored_assets):
                return TaskResponse(worker_name, missing_keys=missing_keys)
            return TaskResponse(worker_name, pickle.loads(payload)())
        except ResiftError as error:
            raise ResiftError(f"On the worker {worker_name}: {error}") from None
        finally:
            for key in attachments.keys() | (_idle_timers.keys() & asset_keys):
                _restart_idle_timer(key)


def run_in_process(task: Callable[[], Any]) -> TaskResponse:
    with _task_lock:
        return TaskResponse("driver", task())


def check_version(driver_version: str, worker_name: str) -> None:
    if driver_version != __version__:
        raise ClusterError(
            f"The worker {worker_name} has resift {__version__}, and the driver {driver_version}. "
            "Install the same version on both."
        )


def get_thread_count() -> int | None:
    """The number of CPU threads that the running task may use; None for all."""
    return _thread_count.get()


def _restart_idle_timer(key: str) -> None:
    def release_if_idle() -> None:
        with _task_lock:
            if _idle_timers.get(key) is timer:  # Otherwise a task used the asset while this one waited.
                del _idle_timers[key]
                release_asset(key)

    if key in _idle_timers:
        _idle_timers[key].cancel()
    timer = _idle_timers[key] = threading.Timer(ASSET_IDLE_TIMEOUT, release_if_idle)
    timer.daemon = True
    timer.start()
