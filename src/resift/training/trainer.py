"""The optimizer step, and the state from which training resumes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from resift.models.loading import Model
from resift.models.options import ModelOptions
from resift.sampling.groups import Group
from resift.training.devices import select_training_device, select_training_precision
from resift.training.distributed import DistributedContext
from resift.training.gradient_check import build_checked_module
from resift.training.options import TrainingOptions

_MAX_GRADIENT_NORM = 1.0
_NORM_CHUNK_SIZE = 1 << 20
"""An fp32 norm over a whole model loses precision on a CPU, so it is computed in chunks."""
_MERGER_RATE_FACTOR = 5
_NEW_OUTPUT_RATE_FACTOR = 20


def compute_learning_rate_factor(step_index: int, step_count: int, warmup: float) -> float:
    """The fraction of the peak learning rate: a linear warmup, then a linear decay to zero."""
    warmup_steps = math.ceil(warmup * step_count)
    decay_steps = max(step_count - warmup_steps, 1)
    return min((step_index + 1) / (warmup_steps + 1), (step_count - step_index) / decay_steps)


class Trainer:
    """AdamW with warmup and gradient clipping. Every process runs one, and their weights stay equal."""

    def __init__(
        self,
        model: Model,
        model_options: ModelOptions,
        options: TrainingOptions,
        step_count: int,
        seed: int,
        new_head_bias: float | None = None,
        context: DistributedContext | None = None,
    ) -> None:
        """`new_head_bias` is the initial output bias of a new head. None if the head is pretrained."""
        self.options = options
        self.step_count = step_count
        self.seed = seed
        self.new_head_bias = new_head_bias
        self.context = context or DistributedContext()
        self.thread_count = self.context.thread_count or model_options.threads
        self.uses_dropout = True
        self.allows_int8_validation = model_options.precision in ("auto", "int8")
        device = select_training_device(model_options)
        precision = select_training_precision(model_options.precision, model, device)
        self.module = build_checked_module(
            model, options, device, precision, allow_cpu=self.context.world_size == 1
        )
        rate_factors = {"merger.": _MERGER_RATE_FACTOR}
        if new_head_bias is not None:
            output_layer = list(self.module.weights)[-1].rpartition(".")[0]
            rate_factors[f"{output_layer}."] = _NEW_OUTPUT_RATE_FACTOR
            if (bias := self.module.weights.get(f"{output_layer}.bias")) is not None:
                bias.data.fill_(new_head_bias)
        self._optimizer = _create_optimizer(self.module.weights, options, rate_factors)
        self._gradient_chunks = list(torch.split(self.module.gradients, _NORM_CHUNK_SIZE))

    def train_step(self, step_index: int, groups: Sequence[Group]) -> float:
        """Update the weights from one batch, and return its mean loss. `step_index` counts from 0.

        Each process computes the gradient of its shard. Dropout depends on the seed, the step and the rank.
        """
        factor = compute_learning_rate_factor(step_index, self.step_count, self.options.warmup)
        for parameter_group in self._optimizer.param_groups:
            parameter_group["lr"] = parameter_group["peak_lr"] * factor
        device = self.module.device
        shard = self.context.get_shard(groups)
        seeds = np.random.SeedSequence([self.seed, step_index]).generate_state(self.context.world_size)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(int(seeds[self.context.rank]))
            loss = (
                self.module.accumulate_gradients(shard, 1 / len(groups), self.uses_dropout) if shard else 0.0
            )
        loss = self.context.reduce_gradients(self.module.gradients, loss)
        # Nothing below waits for a GPU, so the next batch is tokenized while this step completes.
        norm = torch.nn.utils.get_total_norm(self._gradient_chunks)
        self.module.gradients.mul_((_MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1))
        self._optimizer.step()
        self.module.gradients.zero_()
        return loss

    def state_dict(self) -> dict[str, Tensor]:
        """The weights, and the optimizer's moments and step counts. The keys are a stored format."""
        return {
            f"{kind}/{name}": tensor.detach()
            for name, weight in self.module.weights.items()
            for kind, tensor in {"weight": weight, **self._optimizer.state[weight]}.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, tensor in state.items():
            kind, name = key.split("/", 1)
            weight = self.module.weights[name]
            if kind == "weight":
                weight.data.copy_(tensor)
            else:
                self._optimizer.state[weight][kind] = tensor.to(weight.device, copy=True)


def _create_optimizer(
    weights: Mapping[str, Tensor], options: TrainingOptions, rate_factors: Mapping[str, int]
) -> torch.optim.AdamW:
    """`rate_factors` multiplies the learning rate of the weights whose names start with a key."""
    assert options.learning_rate
    weights_by_settings: dict[tuple[float, float], list[Tensor]] = {}
    for name, weight in weights.items():
        factor = next((factor for prefix, factor in rate_factors.items() if name.startswith(prefix)), 1)
        weight_decay = options.weight_decay if weight.ndim > 1 else 0.0
        weights_by_settings.setdefault((options.learning_rate * factor, weight_decay), []).append(weight)
    parameter_groups = [
        {"params": parameters, "peak_lr": peak_rate, "weight_decay": weight_decay}
        for (peak_rate, weight_decay), parameters in weights_by_settings.items()
    ]
    return torch.optim.AdamW(parameter_groups, fused=True)
