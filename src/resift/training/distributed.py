"""Data parallelism: the processes that torchrun or accelerate started, and their collective operations."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils.environment import get_cpu_distributed_information
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

from resift.engines.hardware import get_usable_cpu_count
from resift.engines.registry import select_device
from resift.engines.torch.backend import open_device
from resift.errors import ResiftError
from resift.models.options import ModelOptions
from resift.progress import track_progress

_CHUNK_BYTES = 1 << 26
_TIMEOUT = timedelta(days=7)
"""The other processes wait while the main one samples or runs a teacher. gloo detects a dead peer at once."""


class _SharedError(ResiftError):
    """Every process has received this error."""


class _ConnectionLostError(ResiftError):
    """No error can be sent to the other processes any more."""


@dataclass
class DistributedContext:
    """Every process must call the collective methods in the same order. With one process they do nothing.

    Each collective begins with `gather_objects`, which is where a process that has failed sends its error.
    """

    rank: int = 0
    world_size: int = 1
    thread_count: int | None = None
    """This process's CPU threads, if it is one of several."""
    control_group: Any = None
    """The gloo process group for objects and files."""
    gradient_group: Any = None
    """The NCCL process group on GPUs. None is the default group, which uses gloo."""

    @property
    def is_main(self) -> bool:
        """Only the main process reads the data, writes files and prints."""
        return self.rank == 0

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """This process's items, which may be none."""
        return items[self.rank :: self.world_size]

    def track_progress[T](self, items: Iterable[T], description: str, total: int) -> Iterable[T]:
        return track_progress(items, description, total) if self.is_main else items

    def gather_objects[T](self, value: T, error: str | None = None) -> list[T]:
        """Every process's `value`, by rank. If any process passes an `error`, all of them raise it."""
        if self.world_size == 1:
            return [value]
        entries: list[Any] = [None] * self.world_size
        with _detect_lost_connection():
            distributed.all_gather_object(entries, (value, error), self.control_group, weights_only=True)
        for rank, (_, message) in enumerate(entries):
            if message:
                raise _SharedError(f"Process {rank}: {message}" if rank else message)
        return [value for value, _ in entries]

    def broadcast_object(self, value: object = None, classes: Sequence[type] = ()) -> Any:
        """The main process's `value`. Only plain data and instances of `classes` are unpickled."""
        self.gather_objects(None)
        values = [value]
        with _detect_lost_connection(), torch.serialization.safe_globals(list(classes)):
            distributed.broadcast_object_list(values, 0, self.control_group, weights_only=True)
        return values[0]

    def broadcast_file(self, path: Path) -> None:
        """Copy the file at the main process's `path` to each other process's `path`."""
        content = np.fromfile(path, np.uint8) if self.is_main else np.empty(0, np.uint8)
        size = self.gather_objects(len(content))[0]
        content = content if self.is_main else np.empty(size, np.uint8)
        with _detect_lost_connection():
            for chunk in torch.split(torch.from_numpy(content), _CHUNK_BYTES):
                distributed.broadcast(chunk, 0, self.control_group)
        if not self.is_main:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.data)

    def reduce_gradients(self, gradients: Tensor, loss: float) -> float:
        """Sum `gradients` over the processes in place, and return the sum of their losses."""
        losses = self.gather_objects(loss)
        if self.world_size > 1:
            with _detect_lost_connection():
                distributed.all_reduce(gradients, group=self.gradient_group)
        return sum(losses)


@contextmanager
def join_process_group(options: ModelOptions) -> Iterator[DistributedContext]:
    """The launcher's processes, or else this one alone. Only the main process raises an input error."""
    launch = _read_launch_environment()
    context = DistributedContext(launch.rank, launch.world_size) if launch else DistributedContext()
    if not launch:
        yield context
        return
    context.control_group = _init_process_group(context.rank, context.world_size)
    try:
        device, context.thread_count = assign_hardware(launch.local_rank, launch.local_world_size, options)
        if len(device_types := set(context.gather_objects(device.type))) > 1:
            raise _SharedError(
                f"The processes selected {' and '.join(sorted(device_types))}. Choose one with --device."
            )
        context.gradient_group = distributed.new_group(backend="nccl") if device.type == "cuda" else None
        yield context
        with suppress(_ConnectionLostError):  # The job is complete, so a lost peer is harmless.
            context.gather_objects(None)  # The other processes wait for this before they exit.
    except _ConnectionLostError:
        raise
    except (ResiftError, OSError) as error:
        if not isinstance(error, _SharedError):
            with suppress(_SharedError):
                context.gather_objects(None, str(error) or repr(error))
        if context.is_main:
            raise
        # A launcher kills every process when one fails, so wait until the main one has reported and exited.
        with suppress(_ConnectionLostError):
            context.gather_objects(None)
        raise SystemExit(2) from None


def assign_hardware(
    local_rank: int, local_world_size: int, options: ModelOptions
) -> tuple[torch.device, int]:
    """Select this process's device and number of threads on its machine, and return both."""
    if ":" in options.device and local_world_size > 1:
        raise ResiftError(
            f"{local_world_size} processes cannot share device={options.device!r}. "
            "Use --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if options.device in ("auto", "cuda") and torch.cuda.is_available():
        if local_rank >= (gpu_count := torch.cuda.device_count()):
            raise ResiftError(
                f"{local_world_size} processes need one GPU each, but this machine has {gpu_count}. "
                "Launch fewer processes, or use --device cpu."
            )
        torch.cuda.set_device(local_rank)  # Before any kernel, or every process would allocate on GPU 0.
    thread_count = options.threads or max(1, get_usable_cpu_count() // local_world_size)
    if (device := open_device(select_device(options), thread_count)).type == "mps":
        raise ResiftError("Processes cannot share the device mps. Run one process, or use --device cpu.")
    return device, thread_count


def _read_launch_environment() -> Any:
    """accelerate's record of the ranks and world sizes. None unless this process is one of several."""
    launch = get_cpu_distributed_information()
    if launch.world_size > 1:
        if not os.environ.keys() >= {"MASTER_ADDR", "MASTER_PORT"}:
            raise ResiftError(
                f"This process is one of {launch.world_size}, but cannot find the others. "
                "Set MASTER_ADDR and MASTER_PORT, or launch with torchrun."
            )
        return launch
    # accelerate's simple launcher sets the first variable, and the second if --num_processes is over 1.
    if os.environ.keys() >= {"ACCELERATE_USE_CPU", "MASTER_ADDR"} and "WORLD_SIZE" not in os.environ:
        raise ResiftError(
            "accelerate started only one of the requested processes. "
            "Launch with --multi_gpu instead of --cpu: it also starts CPU processes."
        )
    return None


def _init_process_group(rank: int, world_size: int) -> Any:
    """Initialize torch.distributed, and return a second gloo group with a long timeout."""
    if distributed.is_initialized():
        raise ResiftError("torch.distributed is already initialized. Use a separate launch per training job.")
    with _detect_lost_connection():
        store, *_ = next(rendezvous("env://", rank, world_size))
        # torchrun keeps its store across restarts, and it still holds the addresses of the old processes.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = distributed.PrefixStore(attempt, store)  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        atexit.register(distributed.destroy_process_group)
        return distributed.new_group(timeout=_TIMEOUT)


@contextmanager
def _detect_lost_connection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise _ConnectionLostError(
            f"The connection to another process was lost. Launch the job again to resume it. ({cause})"
        ) from error
