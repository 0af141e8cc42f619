"""CUDA graphs for training, where launching a step's kernels takes longer than running them."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resift.engines.torch.cuda_graphs import guard_capture, round_up_to_bucket
from resift.engines.torch.transfer import HostCopy
from resift.inputs.sequences import PackedSequences

_MAX_GRAPH_COUNT = 64
_MIN_TOKEN_STEP = 256

type LossFunction = Callable[[Sequence[Tensor]], Tensor]


def append_padding(sequences: PackedSequences, token_count: int, sequence_count: int) -> PackedSequences:
    """Append padding sequences of near-equal length, to reach `token_count` and `sequence_count`."""
    padding_count = sequence_count - len(sequences)
    length, remainder = divmod(token_count - len(sequences.input_ids), padding_count)
    lengths = (length + (np.arange(padding_count) < remainder)).astype(np.int32)
    return PackedSequences.concatenate([sequences, PackedSequences.from_lengths(lengths)])


def pad_to_bucket(sequences: PackedSequences, max_length: int) -> PackedSequences:
    """Pad to one of a few shapes, with at least one sequence, each of 1 to `max_length` tokens.

    FlashAttention leaves its output uninitialized for a token outside every sequence. A NaN there would
    reach the weight gradients, so every padding token belongs to a sequence.
    """
    token_count = len(sequences.input_ids)
    token_step = max(_MIN_TOKEN_STEP, (1 << token_count.bit_length()) // 16)
    sequence_count = round_up_to_bucket(len(sequences) + -(-token_step // (max_length - 1)), 8, 4)
    min_token_count = token_count + sequence_count - len(sequences)
    return append_padding(sequences, -(-min_token_count // token_step) * token_step, sequence_count)


class _CapturedStep(NamedTuple):
    inputs: list[Tensor]
    loss: Tensor
    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph


class TrainingGraphRunner:
    """Runs a forward and a backward pass. A shape is captured on its second occurrence.

    The passes are separate graphs, so the host reads the loss and prepares the next batch during the
    backward pass. The `grad` tensors of `weights` must exist, and must never be replaced.
    """

    def __init__(self, weights: Sequence[Tensor], device: torch.device) -> None:
        self._weights = list(weights)
        self._device = device
        self._steps: dict[Hashable, _CapturedStep] = {}
        self._seen_keys: set[Hashable] = set()
        # One step runs at a time, so all graphs share one memory pool and one stream.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def accumulate_gradients(
        self, key: Hashable, host_inputs: Sequence[Tensor], compute_loss: LossFunction
    ) -> float:
        """Add the gradients of `compute_loss(inputs)` to the weights' `grad`, and return the loss.

        Calls with an equal `key` must have equal input shapes and an equivalent `compute_loss`.
        """
        caller_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if key in self._seen_keys and key not in self._steps and len(self._steps) < _MAX_GRAPH_COUNT:
                self._steps[key] = self._capture_step(host_inputs, compute_loss)
            self._seen_keys.add(key)
            if step := self._steps.get(key):
                for device_input, host_input in zip(step.inputs, host_inputs, strict=True):
                    device_input.copy_(host_input, non_blocking=True)
                step.forward.replay()
                host_loss = HostCopy(step.loss)
                step.backward.replay()
            else:  # Libraries initialize themselves on a first run, which cannot be captured.
                loss = compute_loss([x.to(self._device, non_blocking=True) for x in host_inputs])
                host_loss = HostCopy(loss)
                self._run_backward(loss)
        caller_stream.wait_stream(self._stream)
        return host_loss.wait_for_tensor().item()

    def _run_backward(self, loss: Tensor) -> None:
        """One fused addition replaces autograd's kernel per weight."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        torch._foreach_add_(gradients, torch.autograd.grad(loss, self._weights))

    def _capture_step(self, host_inputs: Sequence[Tensor], compute_loss: LossFunction) -> _CapturedStep:
        inputs = [torch.empty_like(x, device=self._device) for x in host_inputs]
        forward = torch.cuda.CUDAGraph()
        backward = torch.cuda.CUDAGraph()
        with guard_capture():
            with torch.cuda.graph(forward, self._pool, self._stream, capture_error_mode="thread_local"):
                loss = compute_loss(inputs)
            with torch.cuda.graph(backward, self._pool, self._stream, capture_error_mode="thread_local"):
                self._run_backward(loss)
        return _CapturedStep(inputs, loss.detach(), forward, backward)
