"""Running an architecture with PyTorch."""

import threading
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from resift.engines.base import EncoderOutputs, Engine
from resift.engines.prefix_batching import batch_by_prefix, find_prefixes_to_share
from resift.engines.torch.attention import uses_flash_attention
from resift.engines.torch.cuda_graphs import MAX_TOKENS, CudaGraphRunner
from resift.engines.torch.fused_ops import select_ops_class
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.transfer import HostCopy
from resift.engines.torch.weights import DeviceWeights
from resift.inputs.batching import batch_by_length, batch_in_order
from resift.inputs.sequences import FloatArray, IntArray, PackedSequences
from resift.models.loading import Model

BATCH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": MAX_TOKENS}
_PREFERRED_PAIR_COUNTS = {"cpu": 256, "mps": 512, "cuda": 1024}


class BatchedEngine(Engine):
    """Queues every batch on the device, and waits for the device once."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.preferred_pair_count = _PREFERRED_PAIR_COUNTS[device.type]
        self._device = device
        self._batch_tokens = BATCH_TOKENS[device.type]
        self._lock = threading.Lock()

    def run_encoder(self, sequences: PackedSequences) -> EncoderOutputs:
        with self._lock, torch.inference_mode():
            host_copy = HostCopy(self.run_batches(sequences))
        # The lock is released, so another thread can queue its batches during this wait.
        results = host_copy.wait_for_tensor().numpy()
        if not self.model.merger:
            return EncoderOutputs(results, None)
        return EncoderOutputs(*np.hsplit(results, [-self.model.get_architecture().hidden_size]))

    def run_batches(self, sequences: PackedSequences) -> Tensor:
        """The rows of `_run_batch`, in the order of `sequences`."""
        batches = self._make_batches(sequences)
        results = torch.cat([self._run_batch(sequences.select_rows(batch)) for batch in batches])
        order = torch.from_numpy(np.argsort(np.concatenate(batches)))
        return results[order.to(self._device, non_blocking=self._device.type == "cuda")]

    def _make_batches(self, sequences: PackedSequences) -> list[IntArray]:
        return list(batch_by_length(sequences.lengths, self._batch_tokens))

    @abstractmethod
    def _run_batch(self, sequences: PackedSequences) -> Tensor:
        """For each sequence, the head's outputs, followed by the pooled vector if the model has a merger."""


class TorchEngine(BatchedEngine):
    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(model, device)
        architecture = model.get_architecture()
        encoder_weights = DeviceWeights(model.checkpoint, device, dtype)
        # Half-precision logits would tie.
        head_weights = self._head_weights = DeviceWeights(model.checkpoint, device, torch.float32)

        uses_flash = uses_flash_attention(architecture, device, dtype)
        # Fusion is for the fast path. The fallback to fp32 keeps PyTorch's own kernels.
        ops_class = select_ops_class(device) if uses_flash else TorchOps

        def forward(batch: PackedBatch) -> Tensor:
            pooled = architecture.encode_sequences(ops_class(encoder_weights, batch)).float()
            outputs = architecture.head(TorchOps(head_weights, batch), pooled)
            return torch.cat([outputs, pooled], dim=1) if model.merger else outputs

        self._forward = forward
        self._graphs = None
        if uses_flash:
            self._graphs = CudaGraphRunner(forward, device, model.max_length)
        elif architecture.attention_configs[0].relative_positions and device.type != "cpu":
            self._batch_tokens //= 4  # Every score's bias is in memory.

    def run_merger(self, pooled: FloatArray, window_counts: IntArray) -> FloatArray:
        with self._lock, torch.inference_mode():
            passages = PackedBatch.from_sequences(PackedSequences.from_lengths(window_counts), self._device)
            vectors = torch.from_numpy(pooled).to(self._device)
            return self.model.merge_windows(TorchOps(self._head_weights, passages), vectors).cpu().numpy()

    def _make_batches(self, sequences: PackedSequences) -> list[IntArray]:
        if self._graphs:
            batches = batch_in_order(sequences.lengths, self._batch_tokens)
            return [np.array(batch, np.int32) for batch in batches]
        if prefixes := find_prefixes_to_share(self.model.get_architecture(), sequences):
            return batch_by_prefix(prefixes, self._batch_tokens)
        return super()._make_batches(sequences)

    def _run_batch(self, sequences: PackedSequences) -> Tensor:
        prefixes = find_prefixes_to_share(self.model.get_architecture(), sequences)
        if self._graphs and len(sequences.input_ids) <= MAX_TOKENS:
            return self._graphs(sequences, prefixes)
        return self._forward(PackedBatch.from_sequences(sequences, self._device, prefixes))
