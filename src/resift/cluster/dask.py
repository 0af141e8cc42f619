"""A dask.distributed cluster: assets as plugins, and errors where Dask would wait indefinitely.

What is sent to the cluster is defined in nested scopes, so that it is pickled by value. A process that
lacks resift, or has another version, can then load it and report that.
"""

import gc
import math
import time
import uuid
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from resift.cluster.assets import AssetFiles, WorkerAsset
from resift.cluster.executor import ExecutorAdapter
from resift.cluster.worker import ClusterError, TaskResponse
from resift.errors import ResiftError, require_extra
from resift.progress import log
from resift.version import __version__

with require_extra("cluster", "A cluster"):
    import dask
    from distributed import Client, KilledWorker, SchedulerPlugin, WorkerPlugin, get_worker

_MEMORY_REMEDY = "Give the workers more memory, or start them with --memory-limit 0."
_HEALTH_CHECK_INTERVAL = 1.0


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    try:
        if not address.strip():  # Dask would start a local cluster, or take an address from its settings.
            raise ValueError("the address is empty")
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot connect to a Dask scheduler at {address!r} ({error}). Pass the address that "
            "`dask scheduler` prints. For tls://, also set the DASK_DISTRIBUTED__COMM__TLS__* variables."
        ) from None
    with client:
        yield client


class DaskAdapter(ExecutorAdapter):
    """Tasks go through the executor, so that the options of `get_executor`, such as `resources`, apply."""

    def __init__(self, executor: Any, job_cleanup: ExitStack) -> None:
        self._client: Any = executor if isinstance(executor, Client) else _find_client(executor, job_cleanup)
        super().__init__(executor.get_executor() if isinstance(executor, Client) else executor)
        self._job_cleanup = job_cleanup
        self._connect_timeout = dask.utils.parse_timedelta(
            dask.config.get("distributed.comm.timeouts.connect")
        )
        self._registered_keys: set[str] = set()
        self._worker_addresses: set[str] = set()
        self._problem_start_times: dict[str, float] = {}
        self._last_check_time = -math.inf

    def get_worker_count(self) -> int:
        if time.monotonic() > self._last_check_time + _HEALTH_CHECK_INTERVAL:
            self._check_health()
        return max(1, len(self._worker_addresses))

    def submit_request(self, assets: dict[str, WorkerAsset[Any]], *request: Any) -> Future[TaskResponse]:
        def resift(*request: Any) -> Any:  # Dask names the task after the function.
            from resift.cluster.worker import run_serialized_task

            worker = get_worker()
            return run_serialized_task(*request, worker.state.nthreads, worker.address)  # type: ignore[call-arg]

        for key in assets.keys() - self._registered_keys:
            self._register_asset(key, assets[key].files)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.executor.submit(resift, *request, pure=False)  # type: ignore[call-arg]

    def translate_error(self, error: BaseException) -> BaseException:
        if isinstance(error, KilledWorker):
            return ResiftError(
                f"{error.allowed_failures + 1} workers died on one task, last {error.last_worker.address}. "
                f"See their logs; Dask kills a worker near its memory limit. {_MEMORY_REMEDY}"
            )
        return super().translate_error(error)

    def _register_asset(self, key: str, files: AssetFiles) -> None:
        """Send the files to every present and future worker, until the job ends or the driver disconnects."""
        name = f"resift-{key}"
        client_id = self._client.id
        driver_version = __version__

        class AssetPlugin(WorkerPlugin):  # type: ignore[misc]
            def __init__(self, files: dict[str, bytes]) -> None:
                self.files = files

            def setup(self, worker: Any) -> None:
                from resift.cluster import assets
                from resift.cluster.worker import check_version

                check_version(driver_version, worker.address)
                assets.store_asset(key, self.files)
                self.files = {}

            def teardown(self, worker: Any) -> None:
                from resift.cluster import assets

                assets.release_asset(key)

        class DisconnectPlugin(SchedulerPlugin):  # type: ignore[misc]
            def remove_client(self, scheduler: Any, client: str) -> None:
                if client == client_id:
                    scheduler.remove_plugin(name)
                    scheduler.loop.add_callback(scheduler.unregister_worker_plugin, None, name)

        self._registered_keys.add(key)
        self._job_cleanup.callback(self._unregister_asset, key, name)
        try:
            # If a worker dies during the broadcast, any worker that it missed gets the files with a task.
            with suppress(OSError):
                self._client.register_plugin(DisconnectPlugin(), name)
                self._client.register_plugin(AssetPlugin(files), name)
        except ModuleNotFoundError as error:
            raise self.translate_error(error) from None

    def _unregister_asset(self, key: str, name: str) -> None:
        self._registered_keys.remove(key)
        for unregister in (self._client.unregister_worker_plugin, self._client.unregister_scheduler_plugin):
            if self._client.status == "running":
                with suppress(Exception):  # A dead or incompatible worker must not hide the job's outcome.
                    unregister(name)

    def _check_health(self) -> None:
        """Raise once the cluster has had no worker, or a paused and idle one, for the connect timeout."""
        now = self._last_check_time = time.monotonic()
        scheduler_info = self._fetch_scheduler_info()
        workers = scheduler_info["workers"]
        for address in self._worker_addresses - workers.keys():
            log.warning("The worker %s has left. Other workers will rerun its tasks.", address)
        self._worker_addresses = set(workers)
        problems = [
            f"Dask has paused the worker {address} near its memory limit. {_MEMORY_REMEDY}"
            for address, worker in workers.items()
            if worker["status"] == "paused" and not worker["metrics"]["task_counts"].get("executing")
        ]
        if not workers:
            problems = [
                f"The cluster has no workers. Start some with: dask worker {scheduler_info['address']}"
            ]
            if not self._problem_start_times:
                log.info("Waiting up to %g s for a worker.", self._connect_timeout)
        self._problem_start_times = {text: self._problem_start_times.get(text, now) for text in problems}
        for problem, start_time in self._problem_start_times.items():
            if now > start_time + self._connect_timeout:
                raise ClusterError(problem)

    def _fetch_scheduler_info(self) -> Any:
        with suppress(OSError):
            if self._client.status == "running":
                return self._client.scheduler_info(n_workers=-1)
        raise ClusterError("The Dask scheduler is unreachable. Restart it and run the job again to resume.")


def _find_client(executor: Any, job_cleanup: ExitStack) -> Any:
    """The client of a `Client.get_executor()`, which is the one that records a task submitted to it.

    Dask has no public way to get it. `Client.current()` may be another client, or none, and a new connection
    to the same scheduler would lack the client's TLS credentials. So this searches the live objects.
    """
    key = f"resift-probe-{uuid.uuid4().hex}"
    try:
        probe = executor.submit(int, key=key)
    except Exception as error:
        raise ClusterError(f"executor accepts no tasks ({error}). Connect a new Dask Client.") from None
    job_cleanup.callback(probe.cancel)
    clients = (value for value in gc.get_objects() if issubclass(type(value), Client))
    return next(client for client in clients if key in getattr(client, "futures", ()))
