"""The precision search: the fastest configuration whose logits are close to those of fp32.

Nothing is timed, so the choice does not depend on the machine's load.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from resift.engines.base import FP32, Backend, EngineConfig
from resift.engines.self_check import tokenize_sample
from resift.errors import ResiftError
from resift.models.loading import Model
from resift.progress import log

TOLERANCE = 0.04
"""The largest mean logit error that passes, as a fraction of the logits' standard deviation."""

MIN_HIDDEN_SIZE = 128
"""On a CPU, `auto` runs a narrower model in fp32: its matrix products are too small to gain from less."""


@dataclass(frozen=True)
class Selection:
    engine: str
    device: str
    config: EngineConfig
    reason: str = "requested"
    error: float = 0.0
    error_share: float = 0.0
    is_fallback: bool = False
    """Whether the device failed its check against the CPU."""

    @property
    def is_accurate(self) -> bool:
        return self.error_share <= TOLERANCE  # False for NaN too.


def select_precision(model: Model, backends: Sequence[Backend], precision: str) -> Selection:
    """`backends` are in order of preference. The last one runs fp32, which the others are compared with."""
    reference = backends[-1]
    fp32 = Selection(reference.name, reference.device, FP32)
    if fault := reference.find_fault(FP32):
        return replace(fp32, device="cpu", reason=fault, is_fallback=True)
    if precision == "fp32":
        return fp32
    if precision == "auto" and reference.device == "cpu" and _get_hidden_size(model) < MIN_HIDDEN_SIZE:
        return replace(fp32, reason=f"the hidden size is under {MIN_HIDDEN_SIZE}")

    rejected = None
    for candidate in _measure_candidates(model, backends, precision):
        if candidate.is_accurate and not candidate.is_fallback:
            is_auto = precision == "auto"
            return (
                replace(candidate, reason="the lowest precision that passes the self-check")
                if is_auto
                else candidate
            )
        rejected = candidate
    if rejected and (rejected.is_fallback or precision != "auto"):
        return rejected
    if precision != "auto":
        raise ResiftError(
            f"precision={precision!r} does not run with {reference.name} on this {reference.device}. "
            "Use precision auto or fp32."
        )
    if not rejected:
        return replace(fp32, reason="no lower precision is faster here")
    error = f"{rejected.error_share:.1%} of the logits' standard deviation"
    return replace(fp32, reason=f"{rejected.config.precision} is off by {error}")


def _measure_candidates(model: Model, backends: Sequence[Backend], precision: str) -> Iterator[Selection]:
    """Each configuration that runs, with its error. One that a device gets wrong gives a fallback to fp32."""
    sequences = tokenize_sample(model, "check")
    expected, _ = backends[-1].build_engine(FP32).compute_logits(sequences)
    for backend in backends:
        for candidate_precision in backend.list_fast_precisions() if precision == "auto" else [precision]:
            try:
                for config in backend.iterate_configs(candidate_precision):
                    if fault := backend.find_fault(config):
                        yield Selection(backend.name, backend.device, FP32, fault, is_fallback=True)
                        continue
                    logits, _ = backend.build_engine(config).compute_logits(sequences)
                    error = float(np.abs(logits - expected).mean())
                    error_share = error / max(float(expected.std()), 1e-12)
                    yield Selection(
                        backend.name, backend.device, config, error=error, error_share=error_share
                    )
            except RuntimeError as exception:
                if backend.device != "cpu":
                    raise  # A GPU may be out of memory only for now, and the selection is cached.
                cause = str(exception).strip().rpartition("\n")[2]
                log.info("Skipping %s, which does not run on this machine: %s", candidate_precision, cause)


def _get_hidden_size(model: Model) -> int:
    if model.architecture:
        return model.architecture.hidden_size
    return int(model.checkpoint.config.get("hidden_size", MIN_HIDDEN_SIZE))
