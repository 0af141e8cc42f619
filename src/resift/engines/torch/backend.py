"""The devices and precisions of the two engines that run on PyTorch."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from resift.engines import hardware
from resift.engines.base import FP32, Backend, Engine, EngineConfig
from resift.engines.torch.device_check import DeviceCheck
from resift.engines.torch.engine import TorchEngine
from resift.errors import ResiftError, require_extra
from resift.inputs.sequences import PackedSequences
from resift.models.loading import Model

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def is_device_usable(device: str) -> bool:
    """Whether a kernel runs there. A listed GPU may be full, or too old for this build of PyTorch."""
    try:
        return bool(torch.ones(1, device=device).add(1).item())
    except AssertionError, RuntimeError:
        return False


def open_device(name: str, thread_count: int | None) -> torch.device:
    if not is_device_usable(name):
        raise ResiftError(
            f"PyTorch {torch.__version__} cannot use the device {name!r}. Use device auto or cpu."
        )
    device = torch.device(name)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())  # The current one differs between threads.
    if not hardware.allows_executable_memory():
        # oneDNN generates its kernels at run time.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    torch.set_num_threads(thread_count or min(torch.get_num_threads(), hardware.get_usable_cpu_count()))
    return device


def build_engine(name: str, model: Model, device: torch.device, precision: str) -> Engine:
    if name == "transformers":
        with require_extra("torch", f"Running {model.checkpoint.name} with transformers"):
            from resift.engines.transformers import TransformersEngine
        return TransformersEngine(model, device, _DTYPES[precision])
    engine = TorchEngine(model, device, _DTYPES[precision])
    counts = np.ones(1, np.int32)
    # This reads every weight now, while the files are still those that were checked.
    engine.compute_logits(PackedSequences.from_lengths(counts), counts)
    return engine


class TorchBackend(Backend):
    def __init__(self, name: str, model: Model, device: str, thread_count: int | None) -> None:
        self.name = name
        self.device = device
        self._model = model
        self._torch_device = open_device(device, thread_count)

    def describe_environment(self) -> list[object]:
        device = self._torch_device
        description = torch.cuda.get_device_name(device) if device.type == "cuda" else hardware.describe_cpu()
        return [torch.__version__, str(device), description]

    def list_fast_precisions(self) -> list[str]:
        """On a GPU both half precisions are equally fast, and fp16 has three more bits."""
        on_cpu = ["bf16"] * (hardware.has_native_bf16() and hardware.allows_executable_memory())
        return {"cuda": ["fp16", "bf16"], "mps": ["fp16"], "cpu": on_cpu}[self._torch_device.type]

    def iterate_configs(self, precision: str) -> Iterator[EngineConfig]:
        if precision in _DTYPES:
            yield EngineConfig(precision)

    def build_engine(self, config: EngineConfig) -> Engine:
        return build_engine(self.name, self._model, self._torch_device, config.precision)

    def find_fault(self, config: EngineConfig) -> str | None:
        if self.device == "cpu":
            return None
        problem = self._device_check.find_problem(lambda: self.build_engine(config), config.precision)
        return problem and f"on {self.device}, {problem}"

    @cached_property
    def _device_check(self) -> DeviceCheck:
        return DeviceCheck(build_engine(self.name, self._model, torch.device("cpu"), FP32.precision))
