"""Checks a GPU engine's logits against fp32 on the CPU, to detect a faulty kernel or driver."""

from collections.abc import Callable

import numpy as np
import torch

from resift.engines.base import Engine
from resift.engines.self_check import tokenize_sample

_SEQUENCE_COUNT = 8
_FP32_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.25
"""The largest mean logit error, as a fraction of the logits' standard deviation or of 1, if that is more.

These are far above rounding error. Whether a precision is accurate enough is for `select_precision` to
decide.
"""


class DeviceCheck:
    """Uses a few sequences, from the shortest to the longest, because a large model is slow on a CPU."""

    def __init__(self, cpu_engine: Engine) -> None:
        sequences = tokenize_sample(cpu_engine.model, "check")
        ranks = np.linspace(0, len(sequences) - 1, _SEQUENCE_COUNT, dtype=np.int32)
        self._sequences = sequences.select_rows(np.argsort(sequences.lengths, kind="stable")[ranks])
        self._expected = self._compute_logits(cpu_engine)

    def find_problem(self, build_engine: Callable[[], Engine], precision: str) -> str | None:
        """Why the engine is unusable in `precision`, or None if its logits match the CPU's."""
        if not np.isfinite(self._expected).all():
            return None  # The model is damaged, not the device. Scoring reports that.
        try:
            engine = build_engine()
            logits = [self._compute_logits(engine) for _ in range(2)]  # The second call replays a CUDA graph.
        except torch.OutOfMemoryError:
            raise  # It may be temporary, and the result of this check is cached.
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            return f"a kernel failed in {precision} ({cause})"
        mean_error = float(np.abs(logits - self._expected).mean(axis=1).max())
        tolerance = _FP32_TOLERANCE if precision == "fp32" else _HALF_TOLERANCE
        if mean_error <= tolerance * max(float(self._expected.std()), 1):  # False for NaN.
            return None
        return f"the {precision} logits differ by {mean_error:.3g} from fp32 on the CPU"

    def _compute_logits(self, engine: Engine) -> np.ndarray:
        """With a merger, the sequences are also merged as the windows of two passages."""
        window_counts = np.array([1, _SEQUENCE_COUNT - 1], np.int32)
        logits = engine.compute_logits(self._sequences, window_counts)
        return np.concatenate([part for part in logits if part is not None])
