import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dask
import pytest
from dask_cluster import start_cluster, wait_until

import resift
from resift import ResiftError
from resift.cluster.assets import WorkerAsset
from resift.cluster.dask import connect_client
from resift.cluster.executor import WorkerPool
from resift.cluster.scorer import PoolScorer
from resift.cluster.worker import get_thread_count
from resift.data.trec import read_run
from resift.models.options import ModelOptions
from resift.sampling.groups import read_groups

SHORT_TIMEOUT = {"distributed.comm.timeouts.connect": "0.1s"}


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr("resift.cluster.dask._HEALTH_CHECK_INTERVAL", 0.1)
    monkeypatch.setattr("resift.cluster.executor._POLL_INTERVAL", 0.1)


@pytest.fixture
def start_driver(fork_server):
    @contextmanager
    def run_driver(*args):
        command = [fork_server.python, "-m", "resift", *map(str, args)]
        streams = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(command, env=fork_server.get_environment(), **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    return run_driver


def pause_scoring(cluster, chunk_index):
    return cluster.pause_workers("resift.pipeline.scoring", "score_chunk", chunk_index)


def pause_training(cluster):
    return cluster.pause_workers("resift.training.loop", "save_state")


def run_on_every_worker(cluster, *args, **kwargs):
    """`resift.run`, in which no worker can finish the job before each has taken a chunk."""
    with ThreadPoolExecutor(1) as background, pause_scoring(cluster, 0) as list_paused_workers:
        job = background.submit(resift.run, *args, **kwargs)
        wait_until(lambda: job.done() or len(list_paused_workers()) == len(cluster.workers))
    return job.result()


def get_file_size(file):
    return file.stat().st_size if file.exists() else 0


def run_on_cluster(cluster, task, **executor_options):
    with WorkerPool(cluster.client.get_executor(**executor_options)) as pool:
        return pool.run_task(task)


def list_retained_state(cluster):
    """The asset files and plugins that remain on the workers and the scheduler."""
    names = cluster.client.run_on_scheduler(
        lambda dask_scheduler: [*dask_scheduler.plugins, *dask_scheduler.worker_plugins]
    )
    files = [path for directory in cluster.workers for path in directory.glob("cache/assets/*")]
    return files + [name for name in names if name.startswith("resift")]


def record_model_loads(cluster):
    """Return a function that lists each worker's precision in each later `Reranker.from_model` call."""

    def install_recorder(dask_worker):
        from resift import Reranker

        load = vars(dask_worker).setdefault("original_load", Reranker.from_model)
        loads = dask_worker.loads = []
        Reranker.from_model = lambda options: loads.append(options.precision) or load(options)

    cluster.client.run(install_recorder)
    return lambda: sorted(cluster.client.run(lambda dask_worker: dask_worker.loads).values())


def test_workers_cannot_read_the_drivers_files(cluster, tiny_model):
    with pytest.raises(PermissionError, match="A worker read"):
        cluster.client.submit((tiny_model / "config.json").read_text).result()


def test_a_run_equals_the_local_one_and_each_worker_gets_the_model_once(
    cluster, data, tiny_model, expected, local_result
):
    def count_transfers():
        return [
            (directory / "log").read_text().count("Starting Worker plugin resift")
            for directory in cluster.workers
        ]

    model = ModelOptions(str(tiny_model), precision="fp32")
    get_loads = record_model_loads(cluster)
    initial_counts = count_transfers()
    result = run_on_every_worker(cluster, data, model=model, executor=cluster.client)
    assert result.run == expected
    assert result.settings == local_result.settings
    assert get_loads() == [["fp32"], ["fp32"]]
    assert count_transfers() == [count + 1 for count in initial_counts]
    assert not list_retained_state(cluster)


def test_assets_are_private_during_a_job_and_removed_when_it_fails(cluster, tiny_model):
    with pytest.raises(KeyError), WorkerPool(cluster.client.get_executor()) as pool:
        PoolScorer(ModelOptions(str(tiny_model), precision="fp32"), pool)
        for directory in cluster.workers:
            assert any(directory.glob("cache/assets/*/*/model.safetensors"))
            assert (directory / "cache/assets").stat().st_mode & 0o777 == 0o700
        raise KeyError
    assert not list_retained_state(cluster)


def test_a_worker_uses_its_dask_thread_count(cluster):
    assert run_on_cluster(cluster, get_thread_count) == 1


def test_the_options_of_get_executor_apply(cluster):
    for directory in cluster.workers:
        assert run_on_cluster(cluster, Path.cwd, workers=[directory.name]) == directory


def test_a_hub_model_is_sent_to_workers_that_are_offline(cluster, toy, minilm):
    model = ModelOptions(minilm, precision="fp32")
    result = resift.run(toy, model=model, depth=2, executor=cluster.client.get_executor())
    assert result.settings == resift.run(toy, model=model, depth=2).settings


def test_all_workers_take_the_precision_that_the_first_chose(cluster, data, tiny_model):
    get_loads = record_model_loads(cluster)
    result = run_on_every_worker(
        cluster, data, model=tiny_model, depth=40, executor=cluster.client.get_executor()
    )
    assert get_loads() == [["auto"], [result.settings.model["precision"]]]


def test_a_run_survives_the_loss_of_all_its_initial_workers(
    cluster, data, tiny_model, expected, tmp_path, caplog
):
    model = ModelOptions(str(tiny_model), precision="fp32")
    output = tmp_path / "out"
    with ThreadPoolExecutor(1) as background, pause_scoring(cluster, 1):
        job = background.submit(resift.run, data, output, model=model, executor=cluster.client.get_executor())
        wait_until(lambda: job.done() or get_file_size(tmp_path / "out.partial"))
        for directory in list(cluster.workers):
            cluster.kill_worker(directory)
        wait_until(lambda: job.done() or "has left" in caplog.text)
        assert not job.done()
        cluster.add_workers(1)
        assert job.result().run == expected
    assert "has left" in caplog.text and not list_retained_state(cluster)
    assert any(
        "Starting Worker plugin resift" in (directory / "log").read_text() for directory in cluster.workers
    )


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_driver_resumes(
    cluster, start_driver, data, tiny_model, expected, caplog, tmp_path, stop_signal
):
    output = tmp_path / "out"
    args = ["run", data, "-o", output, "--model", tiny_model, "--precision", "fp32"]
    args += ["--cluster", cluster.address]
    with pause_scoring(cluster, 1), start_driver(*args) as process:
        wait_until(lambda: process.poll() is not None or get_file_size(tmp_path / "out.partial"))
        process.send_signal(stop_signal)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert not output.exists()
    wait_until(lambda: not list_retained_state(cluster))
    caplog.set_level("INFO", "resift")
    resift.run(data, output, model=ModelOptions(str(tiny_model), precision="fp32"), executor=cluster.client)
    assert "Resuming" in caplog.text
    assert read_run(output) == expected


def test_a_teacher_labels_as_it_does_locally(cluster, toy, tiny_model, cli, tmp_path):
    local = resift.sample(toy, teacher=tiny_model, precision="fp32").groups
    options = "--teacher", tiny_model, "--precision", "fp32", "--cluster", cluster.address
    assert not cli("sample", toy, "-o", tmp_path / "set", *options).returncode
    remote = read_groups(tmp_path / "set")
    assert [{p.id: p.teacher for p in group.passages} for group in remote] == [
        pytest.approx({p.id: p.teacher for p in group.passages}, abs=1e-4) for group in local
    ]
    with pytest.raises(ResiftError, match="Add --teacher"):
        resift.sample(toy, executor=cluster.client.get_executor())


def test_a_study_equals_the_local_one_though_its_driver_and_a_worker_are_killed(
    cluster, start_driver, toy, encoder, tiny_model, tmp_path
):
    spec = tmp_path / "spec.toml"
    remote = tmp_path / "remote"
    spec.write_text(f"""
        data = "{toy}"
        seeds = [0]
        options = {{ model = "{encoder}", max_length = 32, num_queries = 16, num_negatives = 3, depth = 4 }}
        arms = [{{ name = "labels" }}, {{ name = "taught", teacher = "{tiny_model}", loss = "margin-mse" }}]
    """)

    def list_trial_files():
        return [path for directory in cluster.workers for path in directory.glob("cache/trials/*")]

    def read_outcomes(output):
        files = output.glob("trials/[!.]*.json")  # A killed driver may leave a hidden temporary file.
        return {file.name: json.loads(file.read_bytes())["outcome"] | {"seconds": 0} for file in files}

    with (
        pause_training(cluster) as list_paused_workers,
        start_driver("study", spec, "-o", remote, "--cluster", cluster.address) as process,
    ):
        wait_until(lambda: process.poll() is not None or (list_paused_workers() and read_outcomes(remote)))
        assert process.poll() is None, process.stderr.read()
        process.kill()
        wait_until(lambda: not list_retained_state(cluster))
    assert 0 < len(read_outcomes(remote)) < 4
    wait_until(lambda: not list_trial_files())
    with ThreadPoolExecutor(1) as background, pause_training(cluster) as list_paused_workers:
        job = background.submit(resift.run_study, spec, remote, executor=cluster.client.get_executor())
        cluster.kill_worker(wait_until(list_paused_workers)[0])
    assert not job.result().failures
    assert not list_retained_state(cluster)
    assert not list_trial_files()
    resift.run_study(spec, tmp_path / "local", threads=1)
    assert read_outcomes(remote) == read_outcomes(tmp_path / "local")


def test_a_workers_error_is_one_line(cluster, toy, encoder, cli, tmp_path):
    result = cli("run", toy, "-o", tmp_path / "out", "--model", encoder, "--cluster", cluster.address)
    [line] = result.stderr.splitlines()
    assert (
        result.returncode == 2 and line.startswith("error: On the worker tcp://127.0.0.1") and "head" in line
    )


def test_a_cluster_that_cannot_run_tasks_reports_the_cause(tmp_path_factory, fork_server):
    with start_cluster(tmp_path_factory, fork_server) as cluster:

        def assert_refused(message):
            for task in (os.getpid, WorkerAsset("", dict, str).load):
                with dask.config.set(SHORT_TIMEOUT):  # Connections to a live scheduler keep the default.
                    pool = WorkerPool(cluster.client)
                with pytest.raises(ResiftError, match=message), pool:
                    pool.run_task(task)

        assert_refused("has no workers. Start some with: dask worker tcp://")
        for worker, message in (
            ({"code": "import resift.version\nresift.version.__version__ = '0.0'"}, "has resift 0.0, and"),
            ({"code": "sys.modules['resift'] = None"}, "A worker lacks resift"),
            ({"options": ("--memory-limit", "20MB")}, "paused the worker"),
        ):
            directory = cluster.add_workers(**worker)
            if "options" in worker:
                wait_until(lambda: "Pausing" in (directory / "log").read_text())  # noqa: B023
            assert_refused(message)
            cluster.kill_worker(directory)
        pool = WorkerPool(cluster.client.get_executor())
        cluster.scheduler.kill()
        wait_until(lambda: cluster.client.status != "running")
        with pytest.raises(ResiftError, match="scheduler"), pool:
            pool.run_task(os.getpid)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{port}", "bad://127.0.0.1:{port}", ""])
def test_an_address_where_no_scheduler_listens(address):
    with socket.socket() as unused_socket, dask.config.set(SHORT_TIMEOUT):
        unused_socket.bind(("127.0.0.1", 0))
        with (
            pytest.raises(ResiftError, match=r"Cannot connect.*dask scheduler"),
            connect_client(address.format(port=unused_socket.getsockname()[1])),
        ):
            pass


def test_a_missing_extra_prints_the_install_command(toy, tmp_path):
    code = "import sys; sys.modules['distributed'] = None; from resift.cli.app import main; main()"
    command = [sys.executable, "-c", code, "run", toy, "-o", tmp_path / "out", "--cluster", ""]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 2 and 'pip install "resift[cluster]"' in process.stderr
