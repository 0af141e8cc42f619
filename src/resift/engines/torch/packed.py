"""A batch of unpadded sequences on a device."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from resift.inputs.prefixes import SharedPrefixes
from resift.inputs.sequences import PackedSequences


def make_host_buffer(
    sequences: PackedSequences, token_count: int, sequence_count: int, pinned: bool
) -> Tensor:
    """One buffer, for one copy to the device, padded to `token_count` and `sequence_count`.

    Padding tokens belong to no sequence, and padding sequences are empty.
    """
    buffer = torch.empty(4 * token_count + sequence_count + 1, dtype=torch.int32, pin_memory=pinned)
    per_token = buffer.numpy()[: 4 * token_count].reshape(4, token_count)
    cu_seqlens = buffer.numpy()[4 * token_count :]
    used_count = len(sequences.input_ids)
    sequence_indices = np.repeat(np.arange(len(sequences), dtype=np.int32), sequences.lengths)
    columns = sequences.input_ids, sequences.token_type_ids, sequences.position_ids, sequence_indices
    for row, values, padding in zip(per_token, columns, (0, 0, 0, sequence_count), strict=True):
        row[:used_count] = values
        row[used_count:] = padding
    cu_seqlens[: len(sequences)] = sequences.cu_seqlens[:-1]
    cu_seqlens[len(sequences) :] = used_count
    return buffer


def make_prefix_buffer(
    prefixes: SharedPrefixes, token_count: int, distinct_count: int, pinned: bool
) -> Tensor:
    """`inverse` padded to `token_count`, then `distinct_tokens` padded to `distinct_count`, with zeros."""
    buffer = torch.zeros(token_count + distinct_count, dtype=torch.int32, pin_memory=pinned)
    buffer.numpy()[: len(prefixes.inverse)] = prefixes.inverse
    buffer.numpy()[token_count:][: len(prefixes.distinct_tokens)] = prefixes.distinct_tokens
    return buffer


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Tensor
    token_type_ids: Tensor
    position_ids: Tensor
    sequence_indices: Tensor
    """For each token, the index of its sequence."""
    cu_seqlens: Tensor
    max_length: int
    inverse: Tensor | None = None
    distinct_tokens: Tensor | None = None
    """As in `SharedPrefixes`. If given, activations have a row per distinct token, except in attention."""

    @classmethod
    def from_buffer(cls, buffer: Tensor, token_count: int, max_length: int) -> PackedBatch:
        """Views of a buffer that `make_host_buffer` laid out."""
        input_ids, token_type_ids, position_ids, sequence_indices = buffer[: 4 * token_count].view(4, -1)
        return cls(
            input_ids, token_type_ids, position_ids, sequence_indices, buffer[4 * token_count :], max_length
        )

    @classmethod
    def from_sequences(
        cls, sequences: PackedSequences, device: torch.device, prefixes: SharedPrefixes | None = None
    ) -> PackedBatch:
        token_count = len(sequences.input_ids)
        is_cuda = device.type == "cuda"
        host_buffer = make_host_buffer(sequences, token_count, len(sequences), pinned=is_cuda)
        buffer = host_buffer.to(device, non_blocking=is_cuda)
        batch = cls.from_buffer(buffer, token_count, int(sequences.lengths.max()))
        if not prefixes:
            return batch
        prefix_buffer = make_prefix_buffer(prefixes, token_count, len(prefixes.distinct_tokens), is_cuda)
        return batch.share_prefixes(prefix_buffer.to(device, non_blocking=is_cuda))

    def share_prefixes(self, buffer: Tensor) -> PackedBatch:
        """This batch with views of a buffer that `make_prefix_buffer` laid out."""
        token_count = len(self.input_ids)
        return replace(self, inverse=buffer[:token_count], distinct_tokens=buffer[token_count:])

    def select_distinct(self, x: Tensor) -> Tensor:
        """From a row per token to a row per distinct token."""
        return x if self.distinct_tokens is None else x.index_select(0, self.distinct_tokens)

    def expand_distinct(self, x: Tensor) -> Tensor:
        """From a row per distinct token to a row per token."""
        return x if self.inverse is None else x.index_select(0, self.inverse)

    def gather_tokens(self, x: Tensor, token_indices: Tensor) -> Tensor:
        """`expand_distinct(x)[token_indices]`."""
        rows = token_indices if self.inverse is None else self.inverse.index_select(0, token_indices)
        return x.index_select(0, rows)

    @cached_property
    def lengths(self) -> list[int]:
        return self.cu_seqlens.diff().tolist()

    @cached_property
    def attention_mask(self) -> Tensor:
        """[sequences, max_length], true for a token and false for padding."""
        return self._token_indices < self.cu_seqlens[1:, None]

    @cached_property
    def _token_indices(self) -> Tensor:
        return self.cu_seqlens[:-1, None] + torch.arange(self.max_length, device=self.cu_seqlens.device)

    def pad_tokens(self, x: Tensor) -> Tensor:
        """From [tokens, ...] to [sequences, max_length, ...]. Padding repeats the sequence's last token."""
        return x[torch.minimum(self._token_indices, self.cu_seqlens[1:, None] - 1)]

    def softmax_pool(self, x: Tensor, scores: Tensor) -> Tensor:
        """Each sequence's sum of `x`, [tokens, hidden], weighted by the softmax of `scores`, [tokens, 1]."""
        weights = self.pad_tokens(scores)[:, :, 0].masked_fill(~self.attention_mask, -torch.inf).softmax(-1)
        return (weights[:, None] @ self.pad_tokens(x))[:, 0]
