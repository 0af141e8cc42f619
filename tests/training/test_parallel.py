"""Real launches of several processes, which connect over the loopback interface."""

import json
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import save_tiny_model
from toy import NO_DROPOUT

import resift
from resift import ResiftError
from resift.models.options import ModelOptions
from resift.training import distributed

# 40 groups make steps of 13, 13, 13 and 1, and a step has several micro-batches.
OPTIONS = {"learning_rate": 1e-3, "num_negatives": 3, "max_rank": 8, "dev_depth": 8, "batch_size": 13}
OPTIONS |= {"epochs": 2, "batch_tokens": 150, "device": "cpu", "precision": "fp32", "threads": 1}

KILL_AT_STEP_SCRIPT = """
import os, signal
from resift.cli.app import main
from resift.training import loop
from resift.training.trainer import Trainer
loop.SAVE_INTERVAL_SECONDS = 0
train_step = Trainer.train_step
def kill_or_train(self, step_index, groups):
    is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
    if step_index == 5 and self.context.rank == 1 and is_first_attempt:
        os.kill(os.getpid(), signal.SIGKILL)
    return train_step(self, step_index, groups)
Trainer.train_step = kill_or_train
main()
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def make_arguments(data, output, model):
    flags = (f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items())
    return ["train", str(data), "-o", str(output), f"--model={model}", "--json", *flags]


def run_torchrun(fork_server, *args):
    address_flags = ("--master-addr=127.0.0.1", f"--master-port={find_free_port()}")
    return fork_server.run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *address_flags, *args)


def run_accelerate(fork_server, *args):
    address_flags = ("--main_process_ip=127.0.0.1", f"--main_process_port={find_free_port()}")
    return fork_server.run_python(
        "-m", "accelerate.commands.launch", "--num_processes=2", *address_flags, *args
    )


def run_processes(fork_server, root, *commands):
    """Run each command as one rank, in its own directory and without a launcher."""
    env = fork_server.get_environment() | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    processes = []
    try:
        for rank, command in enumerate(commands):
            (directory := root / str(rank)).mkdir()
            rank_env = env | {"RANK": str(rank), "WORLD_SIZE": str(len(commands)), "TMPDIR": str(directory)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(command, cwd=directory, env=rank_env, **pipes))
        return [(*process.communicate(timeout=600), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def load_unscaled_weights(directory):
    """The refit of the head multiplies its rounding error too."""
    weights = load_file(directory / "model.safetensors")
    scale = json.loads((directory / "training.json").read_text())["score_shift"]["scale"]
    return weights | {"classifier.weight": weights["classifier.weight"] / scale}


def assert_outputs_match(directory, expected_directory):
    assert read_log(directory) == [pytest.approx(row, abs=1e-5) for row in read_log(expected_directory)]
    actual, expected = map(load_unscaled_weights, (directory, expected_directory))
    # A shift of every key, or of every logit, changes no loss. Adam amplifies its rounding error.
    for name in actual.keys() - {name for name in actual if name.endswith(("key.bias", "classifier.bias"))}:
        torch.testing.assert_close(actual[name], expected[name], atol=2e-5, rtol=0, msg=name)


@pytest.fixture(autouse=True)
def isolate_launches(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("scratch")))


@pytest.fixture(scope="module")
def no_dropout_model(tmp_path_factory):
    """An encoder with no head and no dropout."""
    return save_tiny_model(
        tmp_path_factory.mktemp("no_dropout_model"), "bert", transformers.AutoModel, noise=0.05, **NO_DROPOUT
    )


@pytest.fixture(scope="module")
def single_process_output(toy, no_dropout_model, tmp_path_factory):
    return resift.train(
        toy, tmp_path_factory.mktemp("single_process_output") / "out", model=no_dropout_model, **OPTIONS
    ).output


def test_two_processes_match_one_though_batches_are_uneven(
    fork_server, toy, no_dropout_model, single_process_output, tmp_path
):
    process = run_accelerate(
        fork_server, "--multi_gpu", "-m", "resift", *make_arguments(toy, tmp_path / "out", no_dropout_model)
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["settings"]["processes"] == 2
    assert [process.stderr.count(words) for words in ("Training set: 40", "Step 8:", "Wrote")] == [1, 1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert_outputs_match(tmp_path / "out", single_process_output)


def test_a_killed_job_resumes_exactly_and_only_rank_0_needs_files(fork_server, toy, encoder, tmp_path):
    launch_arguments = ("--max-restarts=1", "--no-python", fork_server.python, "-c", KILL_AT_STEP_SCRIPT)
    process = run_torchrun(fork_server, *launch_arguments, *make_arguments(toy, tmp_path / "out", encoder))
    assert process.returncode == 0 and "Resuming after step" in process.stderr, process.stderr

    # New interpreters have other hash seeds, and finalize torch.distributed at exit.
    commands = (
        [sys.executable, "-m", "resift", *make_arguments(data, "out", model)]
        for data, model in ((toy, encoder), ("no", "no"))
    )
    main_result, other_result = run_processes(fork_server, tmp_path, *commands)
    assert main_result[2] == 0 and other_result == ("", "", 0), (main_result, other_result)
    assert not [*(tmp_path / "1").glob("out*"), *(tmp_path / "1").glob("resift-*")]
    for name in ("log.jsonl", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "0" / "out" / name).read_bytes()


def test_one_process_finishes_what_two_began(
    fork_server, toy, no_dropout_model, single_process_output, tmp_path
):
    arguments = make_arguments(toy, tmp_path / "out", no_dropout_model)
    command = [fork_server.python, "-c", KILL_AT_STEP_SCRIPT, *arguments]
    main_result, _ = run_processes(fork_server, tmp_path, command, command)
    assert main_result[2] == 2 and main_result[1].splitlines()[-1].startswith("error: The connection")
    assert (tmp_path / "out.partial" / "state.safetensors").exists()
    assert_outputs_match(
        resift.train(toy, tmp_path / "out", model=no_dropout_model, **OPTIONS).output, single_process_output
    )


def test_an_input_error_is_printed_once_and_stops_every_process(
    fork_server, toy, no_dropout_model, single_process_output
):
    process = run_torchrun(
        fork_server, "-m", "resift", *make_arguments(toy, single_process_output, no_dropout_model)
    )
    errors = [line for line in process.stderr.splitlines() if line.startswith("error:")]
    assert len(errors) == 1 and str(single_process_output) in errors[0] and "--overwrite" in errors[0]
    assert process.returncode and not process.stdout


def test_rank_0_reports_the_error_of_another_rank(fork_server, toy, no_dropout_model, tmp_path):
    command = [fork_server.python, "-m", "resift", *make_arguments(toy, "out", no_dropout_model)]
    bad_command = [argument.replace("--device=cpu", "--device=cuda:99") for argument in command]
    main_result, other_result = run_processes(fork_server, tmp_path, command, bad_command)
    assert main_result[1].startswith("error: Process 1: PyTorch") and main_result[1].count("\n") == 1
    assert main_result[2] == 2 and other_result == ("", "", 2)


def test_a_launch_that_starts_one_of_two_is_refused(fork_server, toy, no_dropout_model, tmp_path):
    process = run_accelerate(
        fork_server, "--cpu", "-m", "resift", *make_arguments(toy, tmp_path / "out", no_dropout_model)
    )
    assert process.returncode and "Launch with --multi_gpu" in process.stderr and not any(tmp_path.iterdir())


def test_a_launch_without_a_master_address_is_refused(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ResiftError, match="one of 2, but cannot find the others"):
        train_tiny(tmp_path / "out")


def test_threads_are_divided_among_local_processes(monkeypatch, request):
    request.addfinalizer(lambda before=torch.get_num_threads(): torch.set_num_threads(before))  # noqa: B008
    monkeypatch.setattr(distributed, "get_usable_cpu_count", lambda: 7)
    assert distributed.assign_hardware(1, 2, ModelOptions(device="cpu"))[1] == torch.get_num_threads() == 3
    assert distributed.assign_hardware(1, 2, ModelOptions(device="cpu", threads=1))[1] == 1
    with pytest.raises(ResiftError, match="CUDA_VISIBLE_DEVICES"):
        distributed.assign_hardware(1, 2, ModelOptions(device="cuda:0"))
