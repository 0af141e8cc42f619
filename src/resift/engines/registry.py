"""The engines by name, and which of them runs a model on which device."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

from resift.engines.base import Backend, Engine
from resift.engines.hardware import allows_executable_memory, has_amx, may_have_gpu
from resift.engines.native.backend import NativeBackend, is_native_supported
from resift.engines.openvino.backend import OpenVinoBackend
from resift.engines.precision import Selection
from resift.engines.selection_cache import load_or_select_precision
from resift.errors import ResiftError, require_extra
from resift.models.loading import Model
from resift.models.options import ModelOptions
from resift.progress import log


class Registration(NamedTuple):
    create_backend: Callable[[str, Model, str, int | None], Backend]
    """From the engine's name, the model, the device and the number of threads."""
    is_cpu_only: bool


def _create_torch_backend(name: str, model: Model, device: str, thread_count: int | None) -> Backend:
    with require_extra("torch", f"Running {model.checkpoint.name} with {name} on {device}"):
        from resift.engines.torch.backend import TorchBackend

        return TorchBackend(name, model, device, thread_count)


ENGINES = {
    "native": Registration(NativeBackend, is_cpu_only=True),
    "openvino": Registration(OpenVinoBackend, is_cpu_only=True),
    "torch": Registration(_create_torch_backend, is_cpu_only=False),
    "transformers": Registration(_create_torch_backend, is_cpu_only=False),
}


def load_engine(model: Model, options: ModelOptions) -> tuple[Engine, Selection]:
    device = select_device(options)
    names = (
        _list_auto_engines(model, device, options.precision) if options.engine == "auto" else [options.engine]
    )
    if device != "cpu" and ENGINES[names[0]].is_cpu_only:
        raise ResiftError(
            f"The {names[0]} engine runs on the CPU, not on {device}. Leave the engine at auto."
        )
    if ENGINES[names[0]].is_cpu_only and not allows_executable_memory():
        raise ResiftError(
            f"The {names[0]} engine needs executable memory, which this host's security policy forbids. "
            'Allow it, or install "resift[torch]" and use engine auto with precision auto or fp32.'
        )
    backends = {name: ENGINES[name].create_backend(name, model, device, options.threads) for name in names}
    selection = load_or_select_precision(model, list(backends.values()), options.precision)
    backend = backends[selection.engine]
    if selection.is_fallback:
        log.warning("Falling back to fp32 on %s: %s.", selection.device, selection.reason)
        backend = ENGINES[backend.name].create_backend(backend.name, model, selection.device, options.threads)
    if not selection.is_accurate:
        log.warning(
            "In %s, the logits of %s are off by %.1f%% of their standard deviation. Use precision auto.",
            *(selection.config.precision, model.checkpoint.name, 100 * selection.error_share),
        )
    return backend.build_selected_engine(selection.config), selection


def _list_auto_engines(model: Model, device: str, precision: str) -> list[str]:
    """In order of preference. OpenVINO runs float precisions, and int8 where it can use AMX."""
    if not model.architecture:
        return ["transformers"]
    if device != "cpu" or (not allows_executable_memory() and find_spec("torch")):
        return ["torch"]
    if precision in ("auto", "int8") and not has_amx() and is_native_supported():
        return ["native", "openvino"]
    return ["openvino"]


def select_device(options: ModelOptions) -> str:
    if options.device != "auto":
        return options.device
    is_cpu_only = options.engine in ENGINES and ENGINES[options.engine].is_cpu_only
    if is_cpu_only or options.precision == "int8" or not may_have_gpu():
        return "cpu"
    try:
        from resift.engines.torch.backend import is_device_usable
    except (ImportError, OSError) as error:
        log.warning("Using the CPU, because PyTorch cannot use the GPU: %s", error)
        return "cpu"
    return next(filter(is_device_usable, ("cuda", "mps")), "cpu")
