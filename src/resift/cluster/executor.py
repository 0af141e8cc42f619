"""The driver's side: runs tasks in this thread or on an executor, with a bounded number pending."""

import io
import multiprocessing
import pickle
import time
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import ExitStack, closing
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from resift.cluster.assets import WorkerAsset
from resift.cluster.worker import ClusterError, TaskResponse, run_in_process, run_serialized_task
from resift.engines.hardware import get_usable_cpu_count
from resift.errors import ResiftError
from resift.version import __version__
lazy from resift.cluster.dask import DaskAdapter

type Labeled[K, T] = tuple[K, Callable[[], T]]

_ASSUMED_WORKER_COUNT = 32
_POLL_INTERVAL = 1.0


class WorkerPool(ExitStack):
    """Runs picklable tasks on `executor`, which may be a Dask `Client`, or else in the calling thread.

    A `with` block delimits a job: at its end the workers release the job's assets.
    """

    def __init__(self, executor: Executor | None = None) -> None:
        super().__init__()
        self._adapter = None if executor is None else _create_adapter(executor, self)

    @property
    def has_executor(self) -> bool:
        return self._adapter is not None

    def run_task[T](self, task: Callable[[], T]) -> T:
        with self.run_tasks([(None, task)]) as results:
            return next(results)[1]()

    def run_tasks[K, T](
        self, tasks: Iterable[Labeled[K, T]], tasks_per_worker: int = 1
    ) -> closing[Generator[Labeled[K, T]]]:
        """For each (label, task), yield the label and a function that returns the result or raises.

        The order is that of completion. At most `tasks_per_worker` tasks per worker are pending, and
        leaving the `with` block cancels them.
        """
        if self._adapter is None:
            return closing(task for task in tasks)
        return closing(_dispatch_tasks(self._adapter, iter(tasks), tasks_per_worker))


class ExecutorAdapter:
    """For an executor that offers only `submit`."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    def get_worker_count(self) -> int:
        return _ASSUMED_WORKER_COUNT

    def submit_task(self, task: Callable[[], Any], attached_keys: Collection[str]) -> Future[TaskResponse]:
        payload, assets = serialize_task(task)
        attachments = {key: assets[key].files for key in attached_keys}
        return self.submit_request(assets, __version__, payload, list(assets), attachments)

    def submit_request(self, assets: dict[str, WorkerAsset[Any]], *request: Any) -> Future[TaskResponse]:
        """`request` is the leading arguments of `run_serialized_task`."""
        return self.executor.submit(run_serialized_task, *request)

    def translate_error(self, error: BaseException) -> BaseException:
        if isinstance(error, BrokenExecutor | CancelledError):
            return ClusterError(
                f"The executor has lost its workers or its scheduler ({type(error).__name__}). "
                "Restart it and run the job again to resume."
            )
        if isinstance(error, ModuleNotFoundError):
            return ClusterError(f"A worker lacks {error.name}. Install the driver's packages there.")
        return error


class _ThreadPoolAdapter(ExecutorAdapter):
    def get_worker_count(self) -> int:
        return 1  # A process runs one task at a time.

    def submit_task(self, task: Callable[[], Any], attached_keys: Collection[str]) -> Future[TaskResponse]:
        return self.executor.submit(run_in_process, task)


class _ProcessPoolAdapter(ExecutorAdapter):
    _worker_count = 0

    def get_worker_count(self) -> int:
        # The pool does not expose its size, but starts a process for each task that finds none idle.
        if not self._worker_count:
            for _ in range(get_usable_cpu_count()):
                self.executor.submit(time.sleep, 0.05)
            self._worker_count = max(1, len(multiprocessing.active_children()))
        return self._worker_count

    def submit_request(self, assets: dict[str, WorkerAsset[Any]], *request: Any) -> Future[TaskResponse]:
        return super().submit_request(
            assets, *request, max(1, get_usable_cpu_count() // self.get_worker_count())
        )


def serialize_task(task: Callable[[], Any]) -> tuple[bytes, dict[str, WorkerAsset[Any]]]:
    """Return the pickled task, which a worker loads only after the version check, and its assets by key."""
    assets = {}

    class AssetCollector(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, WorkerAsset):
                assets[value.key] = value
            return NotImplemented

    AssetCollector(buffer := io.BytesIO()).dump(task)
    return buffer.getvalue(), assets


def _dispatch_tasks[K, T](
    adapter: ExecutorAdapter, tasks: Iterator[Labeled[K, T]], tasks_per_worker: int
) -> Generator[Labeled[K, T]]:
    pending_futures: set[Future[TaskResponse]] = set()
    completed: SimpleQueue[tuple[K, Callable[[], T], float, TaskResponse | BaseException]] = SimpleQueue()
    pending_count = 0

    def submit_task(label: K, task: Callable[[], T], attached_keys: Collection[str] = ()) -> None:
        # The executor's thread drops a finished future. In this one, Dask's `__del__` could swallow a Ctrl-C.
        def record_completion(future: Future[TaskResponse]) -> None:
            error = CancelledError() if future.cancelled() else future.exception()
            outcome = future.result() if error is None else adapter.translate_error(error)
            pending_futures.discard(future)
            completed.put((label, task, submission_time, outcome))

        submission_time = time.perf_counter()
        pending_futures.add(future := adapter.submit_task(task, attached_keys))
        future.add_done_callback(record_completion)

    attachment_policy = _AttachmentPolicy()
    try:
        while True:
            # One task per iteration: creating a task can be slow, and results must not wait for that.
            has_capacity = pending_count < tasks_per_worker * adapter.get_worker_count()
            if new_task := has_capacity and next(tasks, None):
                submit_task(*new_task)
                pending_count += 1
            elif not pending_count:
                return
            try:
                label, task, submission_time, outcome = completed.get(not new_task, _POLL_INTERVAL)
            except Empty:
                continue
            if isinstance(outcome, ClusterError):
                raise outcome
            if isinstance(outcome, TaskResponse):
                attached_keys = attachment_policy.select_keys(outcome, submission_time)
                if outcome.missing_keys:
                    submit_task(label, task, attached_keys)
                    continue
            pending_count -= 1
            yield label, partial(_get_result, outcome)
    except BrokenExecutor as error:
        raise adapter.translate_error(error) from error
    finally:
        for future in list(pending_futures):
            future.cancel()


class _AttachmentPolicy:
    """Decides when a task that a worker rejected is resubmitted with the missing assets.

    The executor may route that task to another worker. So the assets are attached at a worker's consecutive
    miss 1, 2, 4, 8, ..., not counting tasks that were already submitted at the last attachment.
    """

    def __init__(self) -> None:
        self._miss_counts: Counter[str] = Counter()
        self._attachment_times: dict[str, float] = {}

    def select_keys(self, response: TaskResponse, submission_time: float) -> Collection[str]:
        worker = response.worker_name
        if not response.missing_keys:
            del self._miss_counts[worker]
        elif submission_time >= self._attachment_times.get(worker, submission_time):
            self._miss_counts[worker] += 1
            if self._miss_counts[worker].bit_count() == 1:
                self._attachment_times[worker] = time.perf_counter()
                return response.missing_keys
        return ()


def _get_result(outcome: TaskResponse | BaseException) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome.result


def _create_adapter(executor: Executor, job_cleanup: ExitStack) -> ExecutorAdapter:
    if any(base.__module__.startswith("distributed.") for base in type(executor).__mro__):
        return DaskAdapter(executor, job_cleanup)
    if not isinstance(executor, Executor):
        raise ResiftError(
            f"executor={executor!r:.60} must be a concurrent.futures.Executor or a Dask Client(ADDRESS)."
        )
    if isinstance(executor, ThreadPoolExecutor):
        return _ThreadPoolAdapter(executor)
    if isinstance(executor, ProcessPoolExecutor):
        return _ProcessPoolAdapter(executor)
    return ExecutorAdapter(executor)
