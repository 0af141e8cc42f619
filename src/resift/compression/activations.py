"""Running a model in fp32 on the CPU, one block at a time, and recording what its blocks compute."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from resift.compression.structure import Block, get_bert
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.weights import DeviceWeights
from resift.inputs.batching import batch_by_length
from resift.inputs.sequences import PackedSequences
from resift.models.loading import Model

_CPU = torch.device("cpu")
_BATCH_TOKENS = 1024


class BlockTrace(NamedTuple):
    """Each tensor has a row per token."""

    input: Tensor
    channels: Tensor
    """The input of the block's last linear layer."""
    update: Tensor
    """The output of that layer, which is added to `input` before the norm."""
    output: Tensor


class _ReplaceableWeights(DeviceWeights):
    """Concatenations are not cached, so that an entry of `tensors` can be replaced."""

    def _concatenate_tensors(self, names: tuple[str, ...]) -> Tensor:
        return torch.cat([self[name] for name in names]) if len(names) > 1 else self[names[0]]


class _RecordingOps(TorchOps):
    last_linear: tuple[Tensor, Tensor]

    def linear(self, x: Tensor, name: str) -> Tensor:
        self.last_linear = x, super().linear(x, name)
        return self.last_linear[1]


def split_batches(sequences: PackedSequences) -> list[PackedBatch]:
    return [
        PackedBatch.from_sequences(sequences.select_rows(np.asarray(rows)), _CPU)
        for rows in batch_by_length(sequences.lengths, _BATCH_TOKENS)
    ]


class BlockRunner:
    """A change to `weights.tensors` applies to later calls."""

    def __init__(self, model: Model) -> None:
        self._architecture = get_bert(model)
        self.weights = _ReplaceableWeights(model.checkpoint, _CPU, torch.float32)

    def embed_tokens(self, batch: PackedBatch) -> Tensor:
        return self._architecture.embed_tokens(TorchOps(self.weights, batch))

    def run_block(self, batch: PackedBatch, x: Tensor, block_index: int) -> BlockTrace:
        ops = _RecordingOps(self.weights, batch)
        output = self._architecture.run_blocks(ops, x, range(block_index, block_index + 1))
        return BlockTrace(x, *ops.last_linear, output)

    def trace_gradients(
        self, batch: PackedBatch, blocks: Sequence[Block]
    ) -> tuple[list[BlockTrace], list[Tensor], list[Tensor]]:
        """The traces of the leading `blocks`, and the logit's gradient at each update and each output."""
        x = self.embed_tokens(batch).requires_grad_()
        traces = []
        for block in blocks:
            traces.append(self.run_block(batch, x, block.index))
            x = traces[-1].output
        ops = TorchOps(self.weights, batch)
        pooled = self._architecture.run_blocks(ops, x, range(len(blocks), 2 * self._architecture.num_layers))
        targets = [trace.update for trace in traces] + [trace.output for trace in traces]
        gradients = list(torch.autograd.grad(self._architecture.head(ops, pooled).sum(), targets))
        detached = [BlockTrace(*(tensor.detach() for tensor in trace)) for trace in traces]
        return detached, gradients[: len(blocks)], gradients[len(blocks) :]
