"""The operations that decoders need, on OpenVINO and PyTorch, against numpy in float64."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from resift.engines.openvino.ops import GraphOps, make_graph_inputs
from resift.engines.openvino.runtime import compile_graph
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.weights import DeviceWeights
from resift.inputs.sequences import PackedSequences
from resift.models.ops import AttentionConfig

LENGTHS = np.array([1, 9, 2, 17, 8], np.int32)
TOKEN_COUNT = int(LENGTHS.sum())
SEQUENCES = PackedSequences(np.arange(TOKEN_COUNT, dtype=np.int32), np.zeros(TOKEN_COUNT, np.int32), LENGTHS)


class MockCheckpoint(dict):
    read_stored = dict.__getitem__

    @property
    def row_differences(self):
        return {}


@pytest.fixture(params=["openvino", "torch", "torch with gradients"])
def run_ops(request):
    """Returns `function(ops, *inputs)` as an array. Each input has a row per token."""

    def run_function(function, *inputs, **weights):
        weights |= {f"input{index}": x for index, x in enumerate(inputs)}
        checkpoint = MockCheckpoint({f"{name}.weight": np.float32(x) for name, x in weights.items()})

        def apply_function(ops):
            return function(ops, *(ops.embedding(f"input{i}", "input_ids") for i in range(len(inputs))))

        if request.param == "openvino":
            ops = GraphOps(checkpoint, 32)
            output = compile_graph(ops.build_graph([apply_function(ops)]))(make_graph_inputs(SEQUENCES))[0]
            return output.reshape(-1, output.shape[-1])[:TOKEN_COUNT]
        device = torch.device("cpu")
        tensors = DeviceWeights(checkpoint, device, torch.float32, trainable=request.param != "torch")
        return (
            apply_function(TorchOps(tensors, PackedBatch.from_sequences(SEQUENCES, device))).detach().numpy()
        )

    return run_function


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def split_sequences(x):
    return np.split(x, LENGTHS.cumsum()[:-1])


def apply_rotary(x, theta):
    """`x` is [heads, length, head_size]. Channels i and i + head_size / 2 are one complex number."""
    _, length, head_size = x.shape
    real, imaginary = np.split(x, 2, axis=-1)
    angles = np.outer(np.arange(length), theta ** -(np.arange(0, head_size, 2) / head_size))
    rotated = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)


def compute_attention(query, key, value, config):
    length = len(query)
    query, key, value = (x.reshape(length, -1, config.head_size).swapaxes(0, 1) for x in (query, key, value))
    if config.rope_theta:
        query, key = (apply_rotary(x, config.rope_theta) for x in (query, key))
    key, value = (x.repeat(config.num_heads // config.num_kv_heads, axis=0) for x in (key, value))
    distances = np.arange(length)[:, None] - np.arange(length)
    is_visible = (np.abs(distances) <= (config.window or length)) & ((distances >= 0) | (not config.causal))
    scores = np.where(is_visible, query @ key.mT / config.head_size**0.5, -np.inf)
    return (softmax(scores, axis=-1) @ value).swapaxes(0, 1).reshape(length, -1)


@pytest.mark.parametrize("group_size", [24, 8])
def test_rms_norm_matches_numpy_per_vector_and_per_head(run_ops, group_size):
    x = (draw_normal(TOKEN_COUNT, 24) + 1) * np.geomspace(1e-3, 1e3, TOKEN_COUNT)[:, None]
    weight = draw_normal(group_size)
    groups = x.reshape(TOKEN_COUNT, -1, group_size)
    expected = groups / np.sqrt(np.square(groups).mean(axis=-1, keepdims=True) + 1e-4) * weight
    actual = run_ops(lambda ops, x: ops.rms_norm(x, "norm", 1e-4), x, norm=weight)
    np.testing.assert_allclose(actual, expected.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        AttentionConfig(6, 2, 4),
        AttentionConfig(2, 2, 4, causal=True),
        AttentionConfig(4, 1, 8, causal=True, rope_theta=100),
        AttentionConfig(4, 2, 8, causal=True, window=3, rope_theta=100),
    ],
    ids=["grouped-query", "causal", "multi-query causal rotary", "sliding window"],
)
def test_attention_matches_numpy(run_ops, config):
    inputs = [draw_normal(TOKEN_COUNT, size, seed=seed) for seed, size in enumerate(config.qkv_sizes)]
    expected = [compute_attention(*qkv, config) for qkv in zip(*map(split_sequences, inputs), strict=True)]
    actual = run_ops(lambda ops, *qkv: ops.attention(*qkv, config), *inputs)
    np.testing.assert_allclose(actual, np.vstack(expected), atol=1e-5)


def test_a_masked_token_stays_masked_under_large_scores(run_ops):
    """Each key scores 20,000 more than the one before it, so a causal query selects its own value."""
    query = np.full((TOKEN_COUNT, 1), 200)
    key = np.arange(TOKEN_COUNT)[:, None] * 100
    value = draw_normal(TOKEN_COUNT, 1)
    config = AttentionConfig(1, 1, 1, causal=True)
    np.testing.assert_allclose(
        run_ops(lambda ops, *qkv: ops.attention(*qkv, config), query, key, value), value, atol=1e-6
    )


@pytest.mark.parametrize(("pooling", "rows"), [("first", slice(1)), ("last", slice(-1, None)), ("mean", ...)])
def test_pooling_matches_numpy(run_ops, pooling, rows):
    x = draw_normal(TOKEN_COUNT, 5)
    expected = [sequence[rows].mean(axis=0) for sequence in split_sequences(x)]
    np.testing.assert_allclose(run_ops(lambda ops, x: ops.pool_tokens(x, pooling), x), expected, atol=1e-6)
