"""The prunable blocks of a model, and saving a model with fewer heads, feed-forward units and layers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from resift.errors import ResiftError
from resift.inputs.sequences import FloatArray, Indices
from resift.models.architectures.bert import Bert, LayerNames
from resift.models.checkpoint import save_tensors
from resift.models.loading import Model
from resift.models.pruned_shapes import PRUNING_KEY, add_padding, serialize_pruned_shapes
from resift.training.export import copy_settings

PRUNABLE_FAMILIES = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


class LayerSize(NamedTuple):
    heads: int
    units: int
    """The size of the feed-forward block's intermediate layer."""


type Plan = list[LayerSize | None]
"""For each layer of the original, its new size, or None if it is removed."""


@dataclass(frozen=True)
class Block:
    """An attention or feed-forward block. Its channels are the inputs of the linear layer `output`."""

    index: int
    """As in `Architecture.run_blocks`: twice the layer, plus 1 for a feed-forward block."""
    inputs: tuple[str, ...]
    """The linear layers that have one output per channel."""
    output: str
    norm: str
    group_size: int
    """The number of channels of a head, or 1 for a feed-forward unit."""
    group_count: int


def check_prunable(model: Model) -> None:
    name = model.checkpoint.name
    family = model.checkpoint.config.get("model_type")
    remedy = "Distill it into a smaller model with `resift train --teacher` instead."
    if family not in PRUNABLE_FAMILIES or not model.architecture:
        raise ResiftError(
            f"model={name} ({family}) cannot be compressed: only the standard variants of "
            f"{', '.join(PRUNABLE_FAMILIES)} can be pruned. {remedy}"
        )
    if model.merger or len(model.checkpoint.modules) > 1:
        part = "a learned merger" if model.merger else "a head in sentence-transformers modules"
        raise ResiftError(f"model={name} has {part}, so it cannot be compressed. {remedy}")
    if model.architecture.num_layers < 2:
        raise ResiftError(f"model={name} has one layer, and the last layer is never pruned. {remedy}")


def get_bert(model: Model) -> Bert:
    assert isinstance(model.architecture, Bert)
    return model.architecture


def list_blocks(model: Model) -> list[Block]:
    architecture = get_bert(model)
    blocks = []
    for layer, attention in enumerate(architecture.attention_configs):
        names: LayerNames = architecture.get_layer_names(layer)
        unit_count = model.checkpoint.get_shape(f"{names.intermediate}.weight")[0]
        projections = names.query, names.key, names.value
        blocks += [
            Block(
                2 * layer,
                projections,
                names.attention_output,
                names.attention_norm,
                attention.head_size,
                attention.num_heads,
            ),
            Block(2 * layer + 1, (names.intermediate,), names.output, names.output_norm, 1, unit_count),
        ]
    return blocks


def get_layer_sizes(model: Model) -> list[LayerSize]:
    counts = [block.group_count for block in list_blocks(model)]
    return list(map(LayerSize, counts[::2], counts[1::2], strict=True))


def get_group_count(plan: Sequence[LayerSize | None], block: Block) -> int:
    """The number of heads or units that `plan` leaves in `block`."""
    size = plan[block.index // 2]
    return size[block.index % 2] if size else 0


def select_channels(model: Model, block: Block, channels: Indices) -> dict[str, FloatArray]:
    """The tensors of `block` that have a row or a column per channel, reduced to `channels`."""
    checkpoint = model.checkpoint
    names = [f"{module}.{kind}" for module in block.inputs for kind in ("weight", "bias")]
    return {name: checkpoint[name][channels] for name in names} | {
        f"{block.output}.weight": np.ascontiguousarray(checkpoint[f"{block.output}.weight"][:, channels])
    }


def save_pruned_model(
    model: Model, plan: Sequence[LayerSize | None], weights: Mapping[str, FloatArray], directory: Path
) -> None:
    """Save `model` with `weights` replaced, and without the layers that `plan` removes.

    `model` is in the format of `export_baseline`. `weights` have the original's names, and may be smaller.
    """
    checkpoint = model.checkpoint
    architecture = get_bert(model)
    prefix = f"{architecture.prefix}{architecture.layer_prefix}."
    kept_layers = [layer for layer, size in enumerate(plan) if size]
    tensors = {}
    shapes = {}
    for name, stored in load_file(checkpoint.directory / "model.safetensors").items():
        new_name = name
        if match := re.fullmatch(rf"{re.escape(prefix)}(\d+)(\..+)", name):
            if int(match[1]) not in kept_layers:
                continue
            new_name = f"{prefix}{kept_layers.index(int(match[1]))}{match[2]}"
        tensor = weights[name] if name in weights else checkpoint[name]
        tensors[new_name] = add_padding(tensor, stored.shape)
        if tensor.shape != stored.shape:
            shapes[new_name] = tensor.shape
    copy_settings(checkpoint, directory)
    save_tensors(tensors, directory / "model.safetensors")
    layer_count_key = "n_layers" if "n_layers" in checkpoint.config else "num_hidden_layers"
    config = {key: value for key, value in checkpoint.config.items() if key != PRUNING_KEY}
    config |= {layer_count_key: len(kept_layers)} | serialize_pruned_shapes(shapes)
    (directory / "config.json").write_text(json.dumps(config, indent=2) + "\n")
