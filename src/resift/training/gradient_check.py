"""Checks the gradients of a GPU, or of int8, against fp32 on the CPU, before training starts."""

from dataclasses import replace

import torch
from torch import Tensor

from resift.errors import ResiftError
from resift.models.loading import Model
from resift.progress import log
from resift.sampling.groups import Group, Passage
from resift.training.devices import TrainingPrecision
from resift.training.module import TrainingModule
from resift.training.options import TrainingOptions

GRADIENT_TOLERANCE = 0.2
"""The largest distance from the CPU's gradient, as a fraction of that gradient's norm."""

_CPU = torch.device("cpu")
# Irrelevant passages labelled positive: the pointwise loss neither saturates nor cancels between them.
_CHECK_GROUPS = [
    Group(query, query, Passage(query, text), ())
    for query, text in (
        ("boiling point of water", "The ferry leaves the north pier at nine, and returns before dusk."),
        ("who wrote the first compiler", "Knead the dough for ten minutes, then let it rise. " * 8),
        ("symptoms of anemia", "Granite is an igneous rock."),
    )
]


def compute_check_gradient(
    model: Model, options: TrainingOptions, device: torch.device, precision: TrainingPrecision
) -> Tensor:
    """The flat gradient of a fixed batch without dropout, on the CPU."""
    module = TrainingModule(model, replace(options, loss="pointwise"), device, precision)
    for _ in range(2 if device.type == "cuda" else 1):  # The second pass replays CUDA graphs.
        module.gradients.zero_()
        module.accumulate_gradients(_CHECK_GROUPS, dropout=False)
    return module.gradients.cpu()


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).square().sum() / expected.square().sum().clamp(min=1e-30)).sqrt())


def build_checked_module(
    model: Model,
    options: TrainingOptions,
    device: torch.device,
    precision: TrainingPrecision,
    allow_cpu: bool = True,
) -> TrainingModule:
    """A module whose gradients match the CPU's: as requested, else in fp32, else on the CPU."""
    if device.type == "cpu" and precision != "int8":
        return TrainingModule(model, options, device, precision)
    expected = compute_check_gradient(model, options, _CPU, "fp32")
    fallbacks: list[TrainingPrecision] = ["fp32"] if precision == "bf16" else []
    for candidate in (precision, *fallbacks):
        try:
            error = compute_relative_error(
                compute_check_gradient(model, options, device, candidate), expected
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as exception:
            problem = f"the backward pass failed ({str(exception).partition('\n')[0]})"
        else:
            if error <= GRADIENT_TOLERANCE:  # False for NaN.
                return TrainingModule(model, options, device, candidate)
            problem = f"the gradient differs by {error:.0%} from fp32 on the CPU"
        problem = f"On {device} in {candidate}, {problem}."
        if candidate == "fp32" and not allow_cpu:
            raise ResiftError(f"{problem} Launch every process with --device cpu.")
        log.warning("%s Falling back to fp32 on %s.", problem, device if candidate == "bf16" else "the CPU")
    return TrainingModule(model, options, _CPU, "fp32")
