"""A model with trainable weights. It tokenizes groups, computes their loss and accumulates gradients."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor

from resift.engines.torch.attention import uses_flash_attention
from resift.engines.torch.engine import BATCH_TOKENS
from resift.engines.torch.packed import PackedBatch, make_host_buffer
from resift.engines.torch.training_graphs import TrainingGraphRunner, append_padding, pad_to_bucket
from resift.inputs.batching import batch_by_length
from resift.inputs.sequences import IntArray, PackedSequences, concatenate_ranges
from resift.inputs.windows import PairWindows
from resift.models.loading import Model
from resift.models.options import MAX_WINDOWS
from resift.sampling.groups import Group
from resift.training.backbones import OpsBackbone, TransformersBackbone, pack_passages
from resift.training.devices import TrainingPrecision
from resift.training.export import copy_settings
from resift.training.losses import compute_group_losses
from resift.training.options import TrainingOptions

_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_GRADIENT_ALIGNMENT = 128


class _MicroBatch(NamedTuple):
    groups: Sequence[Group]
    sequences: PackedSequences
    window_counts: IntArray
    """For each passage, how many consecutive sequences are its windows."""


def _build_targets(groups: Sequence[Group]) -> tuple[Tensor, Tensor]:
    """Two [groups, passages] tensors: the index of each logit, or -1 for padding, and the teacher's score."""
    sizes = np.array([len(group.passages) for group in groups])
    mask = np.arange(sizes.max()) < sizes[:, None]
    indices = np.full(mask.shape, -1)
    teacher_scores = np.zeros(mask.shape, np.float32)
    indices[mask] = np.arange(sizes.sum())
    teacher_scores[mask] = [passage.teacher or 0 for group in groups for passage in group.passages]
    return torch.from_numpy(indices), torch.from_numpy(teacher_scores)


class TrainingModule(torch.nn.Module):
    """The weights are fp32 and keep their checkpoint names. The encoder computes in `precision`."""

    def __init__(
        self, model: Model, options: TrainingOptions, device: torch.device, precision: TrainingPrecision
    ) -> None:
        super().__init__()
        self.model = model
        self.device = device
        self.precision = precision
        self.bf16 = precision == "bf16"
        self._options = options
        self._max_tokens = options.batch_tokens or _MICRO_BATCH_TOKENS[device.type]
        architecture = model.architecture
        self._uses_flash = bool(
            architecture and self.bf16 and uses_flash_attention(architecture, device, torch.bfloat16)
        )
        self.backbone = (
            OpsBackbone(model, device, precision == "int8", options.frozen_layers or 0, self._uses_flash)
            if architecture
            else TransformersBackbone(model, device)
        )
        self.weights = self.backbone.weights
        self.parameter_list = torch.nn.ParameterList(self.weights.values())
        self._graphs = TrainingGraphRunner(list(self.weights.values()), device) if self._uses_flash else None

    @cached_property
    def gradients(self) -> Tensor:
        """One flat tensor. On first access, each weight's `grad` becomes an aligned view of it.

        An embedding's sparse gradient is added into its view.
        """
        sizes = [
            math.ceil(weight.numel() / _GRADIENT_ALIGNMENT) * _GRADIENT_ALIGNMENT
            for weight in self.parameter_list
        ]
        gradients = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        for weight, view in zip(self.parameter_list, torch.split(gradients, sizes), strict=True):
            weight.grad = view[: weight.numel()].view_as(weight)
        return gradients

    def forward(self, sequences: PackedSequences, window_counts: IntArray) -> Tensor:
        """The logit of each passage, whose windows are `window_counts[i]` consecutive sequences."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            x = self._encode_with_checkpointing(sequences, window_counts)
        passages = pack_passages(window_counts, self.device)
        return self.backbone.score_passages(x, passages, self.training)[:, 0]

    def _needs_checkpointing(self, sequences: PackedSequences, window_counts: IntArray) -> bool:
        """Whether this is a group of windowed passages that exceeds the token budget."""
        return bool(window_counts.max() > 1 and self._count_tokens(sequences.lengths) > self._max_tokens)

    def _encode_with_checkpointing(self, sequences: PackedSequences, window_counts: IntArray) -> Tensor:
        """One vector per window. Activation checkpointing keeps a large group within the token budget."""
        if not self._needs_checkpointing(sequences, window_counts):
            return self.backbone.encode_windows(sequences, self.training)
        chunks = list(batch_by_length(sequences.lengths, self._max_tokens))
        training = self.training
        # `checkpoint` saves the RNG state of its arguments' devices.
        device_placeholder = torch.empty(0, device=self.device)

        def encode_chunk(rows: IntArray, _: Tensor) -> Tensor:
            return self.backbone.encode_windows(sequences.select_rows(rows), training)

        vectors = torch.cat(
            [
                torch.utils.checkpoint.checkpoint(encode_chunk, rows, device_placeholder, use_reentrant=False)
                for rows in chunks
            ]
        )
        return vectors[torch.from_numpy(np.argsort(np.concatenate(chunks))).to(self.device)]

    def accumulate_gradients(
        self, groups: Sequence[Group], scale: float = 1.0, dropout: bool = True
    ) -> float:
        """Add the gradient of the groups' summed loss, times `scale`, to `gradients`. Return that product."""
        _ = self.gradients  # Allocates every `grad`.
        micro_batches = self._split_micro_batches(groups)
        total_loss = 0.0
        self.train(dropout)
        for batch in micro_batches:
            if self._graphs and not self._needs_checkpointing(batch.sequences, batch.window_counts):
                total_loss += self._accumulate_with_graphs(self._graphs, batch, scale)
            else:
                logits = self(batch.sequences, batch.window_counts)
                targets = (target.to(self.device) for target in _build_targets(batch.groups))
                loss = self._compute_loss(logits, *targets) * scale
                torch.autograd.backward(loss)
                total_loss += loss.item()
        return total_loss

    def _accumulate_with_graphs(self, graphs: TrainingGraphRunner, batch: _MicroBatch, scale: float) -> float:
        """Padding sequences form passages of their own, whose logits no loss reads."""
        backbone = self.backbone
        max_length = self.model.max_length
        assert isinstance(backbone, OpsBackbone)
        windows = pad_to_bucket(batch.sequences, max_length)
        token_count = len(windows.input_ids)
        window_count = len(windows)
        max_windows = 1 if batch.window_counts.max() == 1 else MAX_WINDOWS
        passage_count = len(batch.window_counts) + math.ceil(
            (window_count - len(batch.sequences)) / max_windows
        )
        passages = append_padding(
            PackedSequences.from_lengths(batch.window_counts), window_count, passage_count
        )
        host_inputs = [
            make_host_buffer(windows, token_count, window_count, pinned=self.device.type == "cuda"),
            make_host_buffer(passages, window_count, passage_count, pinned=self.device.type == "cuda"),
            *_build_targets(batch.groups),
        ]

        def compute_loss(inputs: Sequence[Tensor]) -> Tensor:
            window_buffer, passage_buffer, *targets = inputs
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
                x = backbone.encode_packed(
                    PackedBatch.from_buffer(window_buffer, token_count, max_length), self.training
                )
            outputs = backbone.score_passages(
                x, PackedBatch.from_buffer(passage_buffer, window_count, max_windows), self.training
            )
            return self._compute_loss(outputs[:, 0], *targets) * scale

        key = (
            token_count,
            window_count,
            passage_count,
            max_windows,
            host_inputs[-1].shape,
            scale,
            self.training,
        )
        return graphs.accumulate_gradients(key, host_inputs, compute_loss)

    def _split_micro_batches(self, groups: Sequence[Group]) -> list[_MicroBatch]:
        """Each micro-batch has as many whole groups as fit the token budget, and at least one."""
        windows = self.model.tokenizer(
            [(group.query, passage.text) for group in groups for passage in group.passages]
        )
        sequences = windows.sequences
        window_counts = windows.window_counts
        if self.model.long == "max" and window_counts.max() > 1:
            sequences = sequences.select_rows(self._find_best_windows(windows))
            window_counts = np.ones_like(window_counts)
        # The index of each group's first passage, and of its first window.
        passage_offsets = np.cumsum([0, *(len(group.passages) for group in groups)])
        window_offsets = np.insert(np.cumsum(window_counts), 0, 0)[passage_offsets]
        micro_batches = []
        start = 0
        for end in range(1, len(groups) + 1):
            if (
                end == len(groups)
                or self._count_tokens(sequences.lengths[window_offsets[start] : window_offsets[end + 1]])
                > self._max_tokens
            ):
                rows = np.arange(window_offsets[start], window_offsets[end], dtype=np.int32)
                batch_counts = window_counts[passage_offsets[start] : passage_offsets[end]]
                micro_batches.append(
                    _MicroBatch(groups[start:end], sequences.select_rows(rows), batch_counts)
                )
                start = end
        return micro_batches

    def _count_tokens(self, lengths: IntArray) -> int:
        """Without FlashAttention, a GPU pads every sequence to the longest."""
        return int(
            lengths.sum() if self.device.type == "cpu" or self._uses_flash else len(lengths) * lengths.max()
        )

    def _find_best_windows(self, windows: PairWindows) -> IntArray:
        """Only the best window has a gradient under `max`, so the others need no more than a forward pass."""
        sequences = windows.sequences
        window_counts = windows.window_counts
        window_indices = concatenate_ranges(
            windows.first_window_indices[window_counts > 1], window_counts[window_counts > 1]
        )
        batches = [
            window_indices[rows]
            for rows in batch_by_length(sequences.lengths[window_indices], BATCH_TOKENS[self.device.type])
        ]
        logits = np.zeros(len(sequences), np.float32)
        self.eval()
        with torch.no_grad():
            batch_logits = [self(sequences.select_rows(rows), np.ones_like(rows)) for rows in batches]
        logits[np.concatenate(batches)] = torch.cat(batch_logits).cpu().numpy()
        return windows.find_best_windows(logits)

    def _compute_loss(self, logits: Tensor, indices: Tensor, teacher_scores: Tensor) -> Tensor:
        scores = logits.gather(0, indices.clamp(min=0).flatten()).view(indices.shape)
        options = self._options
        losses = compute_group_losses(options.loss, scores, indices >= 0, teacher_scores, options.margin)
        if options.start_weight:  # The starting model is then the teacher.
            losses += options.start_weight * compute_group_losses(
                "margin-mse", scores, indices >= 0, teacher_scores
            )
        return losses.sum()

    def save_model(self, directory: Path) -> None:
        copy_settings(self.model.checkpoint, directory)
        self.model.checkpoint.save_weights(
            directory, {name: x.numpy(force=True) for name, x in self.weights.items()}
        )
