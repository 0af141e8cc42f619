"""Refitting each remaining block by least squares, on the outputs of its pruned predecessors.

The target is the original model's hidden state, so a block also corrects the errors of those before it.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch

from resift.compression.activations import BlockRunner
from resift.compression.importance import Importance
from resift.compression.regression import Moments
from resift.compression.structure import Plan, get_bert, get_group_count, list_blocks, select_channels
from resift.engines.torch.packed import PackedBatch
from resift.inputs.sequences import FloatArray
from resift.models.loading import Model
from resift.progress import track_progress


def refit_weights(
    model: Model, plan: Plan, importance: Importance, batches: Sequence[PackedBatch]
) -> dict[str, FloatArray]:
    """The changed tensors of the pruned model, under the original's names.

    A removed layer is replaced by a scale and a bias per channel, which are folded into the preceding norm.
    """
    architecture = copy.copy(get_bert(model))
    architecture.attention_configs = [
        replace(config, num_heads=size.heads, num_kv_heads=size.heads) if size else config
        for config, size in zip(architecture.attention_configs, plan, strict=True)
    ]
    original = BlockRunner(model)
    pruned = BlockRunner(replace(model, architecture=architecture))
    weights = pruned.weights
    original_states = [original.embed_tokens(batch) for batch in batches]
    states = list(original_states)
    last_norm = ""
    for block in track_progress(list_blocks(model)[:-2], "Refitting"):
        group_count = get_group_count(plan, block)
        input_size = group_count * block.group_size or architecture.hidden_size
        moments = Moments(input_size, architecture.hidden_size)
        weight_name = f"{block.output}.weight"
        bias_name = f"{block.output}.bias"
        if group_count:
            size = importance.sizes[block.index][group_count]
            selected = select_channels(model, block, size.channels)
            weights.tensors |= {name: torch.from_numpy(tensor) for name, tensor in selected.items()}
            weights.tensors |= {weight_name: size.weight, bias_name: size.bias}
        for index, batch in enumerate(batches):
            target = original.run_block(batch, original_states[index], block.index)
            original_states[index] = target.output
            token_weights = importance.token_weights[block.index][index]
            if group_count:
                trace = pruned.run_block(batch, states[index], block.index)
                residual = target.input + target.update - trace.input - trace.update
                moments.add_rows(token_weights, trace.channels, residual)
            elif block.index % 2:
                moments.add_rows(token_weights, states[index], target.output)
        if group_count:
            weight_change, bias_change = moments.fit_linear()
            weights.tensors[weight_name] = weights[weight_name] + weight_change
            weights.tensors[bias_name] = weights[bias_name] + bias_change
            states = [
                pruned.run_block(*item, block.index).output for item in zip(batches, states, strict=True)
            ]
            last_norm = block.norm
        elif block.index % 2:
            scale, bias = moments.fit_diagonal()
            weights.tensors[f"{last_norm}.weight"] = weights[f"{last_norm}.weight"] * scale
            weights.tensors[f"{last_norm}.bias"] = weights[f"{last_norm}.bias"] * scale + bias
            states = [x * scale + bias for x in states]
    return {name: tensor.contiguous().numpy() for name, tensor in weights.tensors.items()}
