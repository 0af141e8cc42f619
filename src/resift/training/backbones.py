"""The differentiable forward pass of a model: written against `Ops`, or run by transformers."""

import numpy as np
import torch
from torch import Tensor

from resift.engines.prefix_batching import find_prefixes_to_share
from resift.engines.torch.fused_ops import select_ops_class
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.weights import DeviceWeights
from resift.engines.transformers import TransformersEngine
from resift.errors import ResiftError
from resift.inputs.sequences import IntArray, PackedSequences
from resift.models.loading import Model
from resift.training.frozen_layers import NativeFrozenLayers


class OpsBackbone:
    """An architecture that is written against `Ops`. `weights` holds only those that are trained.

    With any frozen layers, the embeddings are frozen too. Both run without dropout.
    """

    def __init__(
        self, model: Model, device: torch.device, int8: bool, frozen_layer_count: int, fused: bool = False
    ) -> None:
        self._architecture = model.get_architecture()
        self._model = model
        self._device = device
        self._int8 = int8
        self._ops_class = select_ops_class(device) if fused else TorchOps
        self._frozen_blocks = range(2 * frozen_layer_count)
        self._device_weights = DeviceWeights(model.checkpoint, device, torch.float32, trainable=True)
        self._native_layers = None
        if int8 and frozen_layer_count:
            self._native_layers = NativeFrozenLayers.from_model(
                model, frozen_layer_count, torch.get_num_threads()
            )

        # A first pass reads exactly the weights that the model uses.
        tensors = self._device_weights.tensors
        batch = pack_passages(np.ones(1, np.int32), device)
        with torch.no_grad():
            x = self._run_frozen_layers(batch) if frozen_layer_count else None
            for weight in tensors.values():
                weight.requires_grad_(False)
            self.score_passages(self.encode_packed(batch, False, x), batch, False)
        self.weights = {name: weight for name, weight in tensors.items() if weight.requires_grad}

    def encode_windows(self, windows: PackedSequences, training: bool) -> Tensor:
        batch = PackedBatch.from_sequences(
            windows, self._device, find_prefixes_to_share(self._architecture, windows)
        )
        if not self._native_layers:
            return self.encode_packed(batch, training)
        states = torch.from_numpy(self._native_layers.compute_states(windows))
        return self.encode_packed(batch, training, batch.select_distinct(states))

    def encode_packed(self, windows: PackedBatch, training: bool, x: Tensor | None = None) -> Tensor:
        """`x` is the output of the frozen layers, if it is already computed."""
        ops = self._ops_class(self._device_weights, windows, training, self._int8)
        if x is None:
            x = (
                self._run_frozen_layers(windows)
                if self._frozen_blocks
                else self._architecture.embed_tokens(ops)
            )
        return self._architecture.run_blocks(
            ops, x, range(self._frozen_blocks.stop, 2 * self._architecture.num_layers)
        )

    def _run_frozen_layers(self, windows: PackedBatch) -> Tensor:
        ops = TorchOps(self._device_weights, windows)
        return self._architecture.run_blocks(ops, self._architecture.embed_tokens(ops), self._frozen_blocks)

    def score_passages(self, x: Tensor, passages: PackedBatch, training: bool) -> Tensor:
        ops = TorchOps(self._device_weights, passages, training)
        if self._model.merger:
            return self._model.merge_windows(ops, x.float())
        return _average_windows(self._architecture.head(ops, x.float()), passages)


class TransformersBackbone:
    """Any other architecture. transformers runs the encoder and the head together."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.engine = TransformersEngine(model, device, torch.float32)
        self.weights: dict[str, Tensor] = dict(self.engine.module.named_parameters())
        if name := next((name for name in self.weights if name not in model.checkpoint), None):
            raise ResiftError(
                f"transformers renames the weight {name}, so resift cannot save it. "
                "Save the model again with transformers' save_pretrained."
            )

    def encode_windows(self, windows: PackedSequences, training: bool) -> Tensor:
        self.engine.module.train(training)
        return self.engine.run_batches(windows)

    def score_passages(self, x: Tensor, passages: PackedBatch, training: bool) -> Tensor:
        return _average_windows(x, passages)


def pack_passages(window_counts: IntArray, device: torch.device) -> PackedBatch:
    """A batch in which each passage is a sequence of its windows' vectors."""
    return PackedBatch.from_sequences(PackedSequences.from_lengths(window_counts), device)


def _average_windows(outputs: Tensor, passages: PackedBatch) -> Tensor:
    return outputs if passages.max_length == 1 else passages.softmax_pool(outputs, torch.zeros_like(outputs))
