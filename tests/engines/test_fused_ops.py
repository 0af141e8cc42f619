"""The Triton kernels against PyTorch's operators. Without a GPU, they run in Triton's interpreter."""

import numpy as np
import pytest
import torch
from tiny import make_random_pairs, save_tiny_model

from resift.engines.torch.fused_ops import FusedOps
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.weights import DeviceWeights
from resift.inputs.prefixes import find_shared_prefixes
from resift.models.loading import load_model
from resift.models.options import ModelOptions

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytest.importorskip("triton")


def encode_pairs(model, ops_class, trainable=False):
    """The pooled vectors, and the weights that gave them."""
    sequences = model.tokenizer(
        [("green tea", passage) for _, passage in make_random_pairs((0, 3, 9))]
    ).sequences
    architecture = model.get_architecture()
    prefixes = find_shared_prefixes(sequences) if architecture.is_causal else None
    weights = DeviceWeights(model.checkpoint, DEVICE, torch.float32, trainable)
    ops = ops_class(weights, PackedBatch.from_sequences(sequences, DEVICE, prefixes))
    return architecture.encode_sequences(ops), weights.tensors


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_fused_operations_give_the_same_vectors(family, tmp_path):
    model = load_model(ModelOptions(str(save_tiny_model(tmp_path, family))))
    actual, expected = (encode_pairs(model, ops_class)[0].cpu() for ops_class in (FusedOps, TorchOps))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_fused_norms_give_the_same_gradients(tmp_path):
    directory = save_tiny_model(tmp_path, "bert", hidden_size=24)  # It leaves a part of each tile empty.
    model = load_model(ModelOptions(str(directory)))
    gradients = []
    for ops_class in (FusedOps, TorchOps):
        vectors, weights = encode_pairs(model, ops_class, trainable=True)
        vectors.sin().sum().backward()
        gradients.append({name: weight.grad for name, weight in weights.items()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
