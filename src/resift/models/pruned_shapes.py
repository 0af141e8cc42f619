"""The shapes of a pruned model's tensors.

transformers requires the same sizes in every layer, so a pruned tensor is stored at its full size, padded
with zeros. config.json lists the shape of each such tensor's leading part, and resift computes only that.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resift.errors import ResiftError
from resift.format_version import check_format_version

PRUNING_KEY = "resift_pruning"
_VERSION = 1

type Shape = tuple[int, ...]


def serialize_pruned_shapes(shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The entry to add to config.json."""
    return {PRUNING_KEY: {"version": _VERSION, "shapes": dict(shapes)}}


def parse_pruned_shapes(
    config: Mapping[str, Any], stored_shapes: Mapping[str, Shape], model_name: str
) -> dict[str, Shape]:
    """The shapes in config.json, by tensor name. Each must fit within the tensor's stored shape."""
    match config.get(PRUNING_KEY):
        case None:
            return {}
        case {"version": version, **content}:
            check_format_version(version, _VERSION, f"{PRUNING_KEY} of {model_name}")
            shapes = content.get("shapes")
            if isinstance(shapes, dict) and all(
                _is_within(shape, stored_shapes.get(name, ())) for name, shape in shapes.items()
            ):
                return {name: tuple(shape) for name, shape in shapes.items()}
    raise _build_mismatch_error(model_name, "does not match the names and shapes of its weights")


def remove_padding(tensor: NDArray[Any], shape: Shape, name: str, model_name: str) -> NDArray[Any]:
    """The leading part of `tensor`. The rest must be zero."""
    part = tensor[tuple(map(slice, shape))].copy()
    if np.count_nonzero(part) != np.count_nonzero(tensor):
        raise _build_mismatch_error(model_name, f"excludes nonzero values of {name}")
    return part


def add_padding(tensor: NDArray[Any], shape: Shape) -> NDArray[Any]:
    if tensor.shape == shape:
        return tensor
    return np.pad(tensor, [(0, full - size) for size, full in zip(tensor.shape, shape, strict=True)])


def _is_within(shape: object, stored_shape: Shape) -> bool:
    return (
        isinstance(shape, list)
        and len(shape) == len(stored_shape) > 0
        and all(
            type(size) is int and 0 < size <= limit for size, limit in zip(shape, stored_shape, strict=True)
        )
    )


def _build_mismatch_error(model_name: str, problem: str) -> ResiftError:
    return ResiftError(
        f"The key {PRUNING_KEY} in config.json of {model_name} {problem}. "
        "Remove the key to run the model at its full size."
    )
