"""Reading the rotary position embedding from config.json."""

from typing import Any

import numpy as np

from resift.models.architectures.base import UnsupportedArchitectureError


def read_rotary(
    config: dict[str, Any], head_size: int, default_theta: float
) -> tuple[float, tuple[float, ...] | None]:
    """`rope_theta` and `rope_divisors`. transformers 5 saves `rope_parameters`; version 4, the other keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", default_theta))
    is_partial = (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1
    if is_partial or any(isinstance(value, dict) for value in rope.values()):
        raise UnsupportedArchitectureError
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return theta, None
        case "linear":
            return theta, (rope["factor"],) * (head_size // 2)
        case "llama3":
            context_length = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
            rotation_counts = context_length / (2 * np.pi * theta ** (np.arange(0, head_size, 2) / head_size))
            multipliers = np.interp(
                rotation_counts, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
            )
            return theta, tuple((1 / multipliers).tolist())
        case rope_type:
            raise UnsupportedArchitectureError(rope_type)
