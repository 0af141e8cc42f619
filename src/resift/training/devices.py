"""The device and the precision of training and of validation."""

from pathlib import Path
from typing import Literal, get_args

import torch

from resift.engines.precision import MIN_HIDDEN_SIZE
from resift.engines.registry import select_device
from resift.engines.torch.backend import open_device
from resift.engines.torch.int8_linear import is_int8_supported
from resift.errors import ResiftError
from resift.models.loading import Model
from resift.models.options import ModelOptions, Precision

TrainingPrecision = Literal["int8", "bf16", "fp32"]


def select_training_device(options: ModelOptions) -> torch.device:
    if options.precision not in ("auto", *get_args(TrainingPrecision)):
        raise ResiftError(
            f"Training cannot run in {options.precision}. Use precision auto, int8, bf16 or fp32."
        )
    return open_device(select_device(options), options.threads)


def select_training_precision(requested: Precision, model: Model, device: torch.device) -> TrainingPrecision:
    """`auto` is bf16 where the hardware has it, else int8 where that is faster, else fp32."""
    if requested == "auto" and has_bf16(device):
        return "bf16"
    if requested in ("bf16", "fp32"):
        return requested
    architecture = model.architecture if device.type == "cpu" and is_int8_supported() else None
    if requested == "int8" and not architecture:
        raise ResiftError(
            "precision='int8' requires a CPU and a model family that the native engine runs, and PyTorch "
            "with OpenMP. Use precision auto."
        )
    return (
        "int8"
        if architecture and (requested == "int8" or architecture.hidden_size >= MIN_HIDDEN_SIZE)
        else "fp32"
    )


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def make_scoring_options(
    model_directory: Path,
    device: torch.device,
    training_precision: TrainingPrecision,
    thread_count: int | None,
    allow_int8: bool = False,
) -> ModelOptions:
    """The precision is that of training or, on a CPU with `allow_int8`, the one that `Reranker` selects."""
    precision: Precision = "bf16" if training_precision == "bf16" and has_bf16(device) else "fp32"
    if allow_int8 and device.type == "cpu":
        precision = "auto"
    return ModelOptions(str(model_directory), device=str(device), precision=precision, threads=thread_count)
