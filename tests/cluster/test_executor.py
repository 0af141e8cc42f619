import multiprocessing
import os
import pickle
import shutil
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count, cycle, islice, product
from pathlib import Path

import pytest
from dask_cluster import wait_until

import resift
from resift import ResiftError
from resift.cache import evict_expired_entries
from resift.cluster.assets import WorkerAsset
from resift.cluster.executor import WorkerPool
from resift.cluster.scorer import PoolScorer
from resift.cluster.worker import TaskResponse, get_thread_count
from resift.engines.hardware import get_usable_cpu_count
from resift.engines.native.backend import is_native_supported
from resift.models.options import ModelOptions

SPAWN = multiprocessing.get_context("spawn")


class RoundRobinExecutor(Executor):
    """An executor of an unknown type, with two processes that each have their own cache."""

    def __init__(self, directory):
        scripts = [f"import os; os.environ['RESIFT_CACHE'] = {str(directory / name)!r}" for name in "ab"]
        self._pools = [ProcessPoolExecutor(1, SPAWN, exec, (script,)) for script in scripts]
        self._next = cycle(self._pools)
        self.sizes = []

    def submit(self, *call):
        self.sizes.append(len(pickle.dumps(call)))
        return next(self._next).submit(*call)

    def shutdown(self, wait=True):
        for pool in self._pools:
            pool.shutdown()


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=SPAWN)])
def test_a_run_on_a_standard_executor_equals_the_local_one(kind, data, tiny_model):
    reranker = resift.Reranker(tiny_model, precision="fp32")
    local_run = resift.run(data, model=reranker, depth=40).run
    expected = {query_id: pytest.approx(hits, abs=1e-4) for query_id, hits in local_run.items()}
    with kind(2) as executor:
        result = resift.run(data, model=reranker, depth=40, executor=executor)
    assert result.run == expected
    assert result.settings.model | {"prompt": None, "instruction": None} == vars(reranker.info)


def test_few_tasks_have_the_asset_attached_and_idle_workers_release_it(tmp_path):
    asset = WorkerAsset("", lambda: {"part/file": bytes(100_000)}, str)
    tasks = [(index, asset.load) for index in range(200)]
    with RoundRobinExecutor(tmp_path) as executor, WorkerPool(executor) as pool:
        with pool.run_tasks(tasks) as results:
            directories = {label: get_result() for label, get_result in results}
        assert len(directories) == 200 and len(set(directories.values())) == 2
        assert 2 <= sum(size > 100_000 for size in executor.sizes) <= 20
        wait_until(lambda: not any(tmp_path.glob("*/assets/*")))
        assert Path(pool.run_task(asset.load), "part/file").stat().st_size == 100_000


class SlowStartExecutor(Executor):
    """Simulates workers that take tasks in turn. None responds until `backlog_size` tasks are submitted."""

    def __init__(self, worker_count, backlog_size):
        self._workers = cycle([(str(index), set()) for index in range(worker_count)])
        self._backlog_size = backlog_size
        self._backlog = []
        self.attachment_count = 0

    def submit(self, function, version, payload, asset_keys, attachments):
        name, stored_keys = next(self._workers)
        stored_keys.update(attachments)
        self.attachment_count += len(attachments)
        future = Future()
        self._backlog.append((future, TaskResponse(name, missing_keys=tuple(set(asset_keys) - stored_keys))))
        self._backlog_size -= 1
        while self._backlog_size <= 0 and self._backlog:
            pending_future, response = self._backlog.pop(0)
            pending_future.set_result(response)
        return future


@pytest.mark.parametrize(("worker_count", "backlog_size"), list(product([1, 2, 3], [1, 31, 32])))
def test_a_backlog_of_rejected_tasks_does_not_multiply_the_transfers(worker_count, backlog_size):
    asset = WorkerAsset("", dict, str)
    executor = SlowStartExecutor(worker_count, backlog_size)
    with WorkerPool(executor).run_tasks((index, asset.load) for index in range(50)) as results:
        assert sorted(label for label, _ in results) == list(range(50))
    assert 1 <= executor.attachment_count <= 3 * worker_count


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_worker_removes_its_assets_when_it_exits(start_method):
    asset = WorkerAsset(Path(), lambda: {"file": b"text"}, Path)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        directory = WorkerPool(executor).run_task(asset.load)
        assert (directory / "file").read_bytes() == b"text"
    assert not directory.exists()


def test_the_assets_of_a_killed_worker_are_evicted():
    with ProcessPoolExecutor(1, SPAWN) as executor:
        pool = WorkerPool(executor)
        directory = pool.run_task(WorkerAsset(Path(), lambda: {"file": b"text"}, Path).load)
        with pytest.raises(ResiftError, match="lost its workers"):
            pool.run_task(partial(os._exit, 1))
        with pytest.raises(ResiftError, match="lost its workers"):
            pool.run_task(int)
    assert directory.exists()
    evict_expired_entries()
    assert not directory.exists()


@pytest.mark.parametrize(("process_count", "expected_count"), [(1, 4), (2, 2)])
def test_the_processes_of_a_pool_divide_the_cores(monkeypatch, process_count, expected_count):
    requests = []
    monkeypatch.setattr("resift.cluster.executor.get_usable_cpu_count", lambda: 4)
    with ProcessPoolExecutor(process_count, SPAWN) as executor:
        submit = executor.submit
        executor.submit = lambda *request: requests.append(request) or submit(*request)
        assert WorkerPool(executor).run_task(get_thread_count) == min(expected_count, get_usable_cpu_count())
    assert requests[-1][-1] == expected_count


def test_the_number_of_pending_tasks_is_bounded():
    indices = count()
    tasks = ((index, int) for index in indices)
    with ThreadPoolExecutor(3) as executor, WorkerPool(executor).run_tasks(tasks, 2) as results:
        assert len(list(islice(results, 20))) == 20
    assert next(indices) <= 20 + 2 * 3


def test_a_model_that_changed_since_it_was_loaded_is_refused(toy, tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    reranker = resift.Reranker(directory, precision="fp32")
    (directory / "config.json").write_text((directory / "config.json").read_text() + "\n")
    with ProcessPoolExecutor(1, SPAWN) as executor, pytest.raises(ResiftError, match="has changed"):
        resift.run(toy, model=reranker, executor=executor)


@pytest.mark.skipif(not is_native_supported(), reason="this CPU lacks the native engine")
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_worker_without_the_first_workers_int8_engine_is_refused(tiny_model, monkeypatch, precision):
    monkeypatch.setattr("resift.engines.registry.has_amx", lambda: False)
    scorer = PoolScorer(ModelOptions(str(tiny_model), device="cpu", precision=precision))
    worker_copy = pickle.loads(pickle.dumps(scorer))
    monkeypatch.setattr(worker_copy._asset, "is_remote", False)
    monkeypatch.setattr(worker_copy._asset, "load", lambda: str(tiny_model))
    monkeypatch.setattr("resift.engines.native.backend.find_host_target", lambda: None)
    if precision == "fp32":
        assert worker_copy.load_reranker().info == scorer.info
    else:
        with pytest.raises(ResiftError, match=r"precision=int8 and engine=native.*--precision fp32"):
            worker_copy.load_reranker()


def test_an_address_is_not_an_executor(toy):
    with pytest.raises(ResiftError, match=r"'a scheduler'.*Client"):
        resift.run(toy, executor="a scheduler")
