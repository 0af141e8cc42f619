"""Which heads and units to remove first, and the logit error that each size of each block causes.

The order is that of the Optimal Brain Surgeon: the channels that the others can best replace go first. Tokens
and output directions are weighted by the logit's gradient, because few of them affect the score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from resift.compression.activations import BlockRunner
from resift.compression.regression import Moments
from resift.compression.structure import Block, list_blocks
from resift.engines.torch.packed import PackedBatch
from resift.inputs.sequences import Indices
from resift.models.loading import Model
from resift.progress import track_progress

_SIZE_STEP_COUNT = 12
_UNIT_ALIGNMENT = 64
"""Feed-forward sizes are multiples of it where possible, which suits the int8 kernels."""
_MAX_REMOVAL_STEPS = 48
"""Saliencies are recomputed this many times over a block."""


@dataclass(frozen=True)
class PrunedBlock:
    """A block at one size: its remaining channels, and its last linear layer refitted to them."""

    channels: Indices
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Importance:
    """The lists have an item per block or layer before the last layer."""

    sizes: list[dict[int, PrunedBlock]]
    """By the number of heads or units."""
    block_errors: list[dict[int, float]]
    """The estimated variance of the change in the logit, for each size."""
    layer_errors: list[float]
    """The same, for the removal of the layer."""
    token_weights: list[list[Tensor]]
    """For each block and each fitting batch, the regression weight of each token."""


def measure_importance(
    model: Model, fitting_batches: Sequence[PackedBatch], check_batches: Sequence[PackedBatch]
) -> Importance:
    """Errors are estimated on `check_batches`, which the regressions have not seen."""
    runner = BlockRunner(model)
    blocks = list_blocks(model)[:-2]
    hidden_size = model.get_architecture().hidden_size
    moments = [Moments(block.group_size * block.group_count) for block in blocks]
    layer_moments = [Moments(hidden_size, hidden_size) for _ in blocks[::2]]
    metrics = [torch.zeros(hidden_size, hidden_size) for _ in blocks]
    token_weights: list[list[Tensor]] = [[] for _ in blocks]
    for batch in track_progress(fitting_batches, "Measuring activations"):
        traces, gradients, _ = runner.trace_gradients(batch, blocks)
        for index, (trace, gradient) in enumerate(zip(traces, gradients, strict=True)):
            weights = gradient.norm(dim=1)
            token_weights[index].append(weights)
            moments[index].add_rows(weights, trace.channels)
            metrics[index] += gradient.T @ gradient
            if index % 2:
                layer_moments[index // 2].add_rows(weights, traces[index - 1].input, trace.output)
    sizes = [
        prune_block(
            block,
            runner.weights[f"{block.output}.weight"],
            runner.weights[f"{block.output}.bias"],
            moments[block.index],
            metrics[block.index],
        )
        for block in blocks
    ]
    layer_fits = [layer.fit_diagonal() for layer in layer_moments]
    return Importance(
        sizes, *_estimate_errors(runner, blocks, sizes, layer_fits, check_batches), token_weights
    )


def list_group_counts(block: Block) -> list[int]:
    """The numbers of heads or units that a block may keep, in descending order."""
    step = -(-block.group_count // _SIZE_STEP_COUNT)
    minimum = 1
    if block.index % 2 and block.group_count > 2 * _UNIT_ALIGNMENT:
        step = -(-step // _UNIT_ALIGNMENT) * _UNIT_ALIGNMENT
        minimum = _UNIT_ALIGNMENT
    return sorted({minimum, *range(step, block.group_count, step), block.group_count}, reverse=True)


def prune_block(
    block: Block, weight: Tensor, bias: Tensor, moments: Moments, metric: Tensor
) -> dict[int, PrunedBlock]:
    """Each size of `list_group_counts`. An output error e costs eᵀ `metric` e.

    With P the inverse covariance of the channels, removing the set R adds tr(W_Rᵀ metric W_R P_RR⁻¹) to the
    cost, after the other weights are refitted by W −= W_R P_RR⁻¹ P_R.
    """
    mean, _ = moments.get_means()
    precision = torch.linalg.inv(moments.compute_covariances()[0])
    weight = weight.double()
    metric = metric.double()
    output_mean = weight @ mean + bias
    groups = torch.arange(len(mean)).view(block.group_count, block.group_size)
    channels = groups.flatten()
    max_removed_count = -(-block.group_count // _MAX_REMOVAL_STEPS)
    sizes = {}
    for group_count in list_group_counts(block):
        while (excess_count := len(channels) // block.group_size - group_count) > 0:
            indices = groups[: len(channels) // block.group_size]
            costs = torch.einsum("ogi,ogj->gij", weight[:, indices], (metric @ weight)[:, indices])
            saliencies = torch.linalg.solve(precision[indices[:, :, None], indices[:, None]], costs)
            order = saliencies.diagonal(dim1=1, dim2=2).sum(1).argsort(stable=True)
            removed_count = min(excess_count, max_removed_count)
            removed = indices[order[:removed_count]].flatten()
            kept = indices[order[removed_count:].sort().values].flatten()
            update = torch.linalg.solve(precision[removed][:, removed], precision[removed][:, kept])
            weight = weight[:, kept] - weight[:, removed] @ update
            precision = precision[kept][:, kept] - precision[kept][:, removed] @ update
            channels = channels[kept]
        new_bias = output_mean - weight @ mean[channels]
        sizes[group_count] = PrunedBlock(channels.numpy(), weight.float(), new_bias.float())
    return sizes


def _estimate_errors(
    runner: BlockRunner,
    blocks: Sequence[Block],
    sizes: Sequence[dict[int, PrunedBlock]],
    layer_fits: Sequence[tuple[Tensor, Tensor]],
    batches: Sequence[PackedBatch],
) -> tuple[list[dict[int, float]], list[float]]:
    """To first order, a change of weights moves a logit by its inner product with that logit's gradient."""
    changes = [_stack_changes(runner, block, sizes[block.index]) for block in blocks]
    block_shifts: list[list[Tensor]] = [[] for _ in blocks]
    layer_shifts: list[list[Tensor]] = [[] for _ in layer_fits]
    for batch in track_progress(batches, "Estimating errors"):
        traces, update_gradients, output_gradients = runner.trace_gradients(batch, blocks)
        ranges = [slice(*bounds) for bounds in pairwise(batch.cu_seqlens.tolist())]
        for index, (trace, gradient) in enumerate(zip(traces, update_gradients, strict=True)):
            channels = torch.nn.functional.pad(trace.channels, (0, 1), value=1.0)
            weight_gradients = torch.stack([gradient[rows].T @ channels[rows] for rows in ranges])
            block_shifts[index].append(weight_gradients.flatten(1) @ changes[index].T)
        for layer, (scale, bias) in enumerate(layer_fits):
            change = traces[2 * layer].input * scale + bias - traces[2 * layer + 1].output
            token_shifts = (change * output_gradients[2 * layer + 1]).sum(1)
            layer_shifts[layer] += [token_shifts[rows].sum() for rows in ranges]
    block_errors = [
        dict(
            zip(
                block_sizes,
                np.maximum.accumulate(torch.cat(shifts).var(0, correction=0).numpy()).tolist(),
                strict=True,
            )
        )
        for block_sizes, shifts in zip(sizes, block_shifts, strict=True)
    ]
    return block_errors, [float(torch.stack(shifts).var(correction=0)) for shifts in layer_shifts]


def _stack_changes(runner: BlockRunner, block: Block, sizes: dict[int, PrunedBlock]) -> Tensor:
    """[sizes, outputs × (channels + 1)]: the change of the last linear layer's weight and bias."""
    weight = runner.weights[f"{block.output}.weight"]
    original = torch.cat([weight, runner.weights[f"{block.output}.bias"][:, None]], 1)
    changes = -original.repeat(len(sizes), 1, 1)
    for change, pruned in zip(changes, sizes.values(), strict=True):
        change[:, torch.from_numpy(pruned.channels)] += pruned.weight
        change[:, -1] += pruned.bias
    return changes.flatten(1)
