"""Each operation against numpy in float64, on odd shapes and extreme values, between guard pages."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, expit, softmax

from resift.engines.base import FP32, EngineConfig
from resift.engines.native import batches
from resift.engines.native.batches import BatchLayout
from resift.engines.native.graph import Binding, fuse_nodes
from resift.engines.native.kernels.features import SUMMARY_COUNT, ProbeFeatures
from resift.engines.native.kernels.rows import GatherRows
from resift.engines.native.ops import TracingOps
from resift.engines.native.program import Program
from resift.engines.native.rounding import CompensatedRounding, find_principal_components
from resift.engines.native.runtime import Runner
from resift.engines.native.store import WeightStore
from resift.errors import ResiftError
from resift.inputs.sequences import PackedSequences
from resift.models.checkpoint import Checkpoint
from resift.models.ops import AttentionConfig, RelativePositions

INT8 = EngineConfig("int8")
LENGTHS = np.array([1, 2, 15, 16, 17, 3, 33, 150, 7, 64, *[1] * 25, 5], np.int32)
TOKEN_COUNT = int(LENGTHS.sum())
POSITIONS = np.concatenate([np.arange(length, dtype=np.int32) for length in LENGTHS])


class Weights(dict):
    name = "the model"
    read_linear = Checkpoint.read_linear
    read_position_projections = Checkpoint.read_position_projections
    read_folded_attention = Checkpoint.read_folded_attention


@pytest.fixture
def run_ops(target, allocate_guarded):
    """Runs `function(ops, *inputs)` on token-wise input arrays, and returns its result as an array."""

    def copy_guarded(array):
        copy = allocate_guarded(array.size).view(array.dtype).reshape(array.shape)
        copy[...] = array
        return copy

    def run_function(function, *inputs, weights=(), config=FP32, lengths=LENGTHS, layout=None, **arrays):
        weights = Weights({name: copy_guarded(np.float32(value)) for name, value in dict(weights).items()})
        ops = TracingOps(WeightStore(weights, target, int(lengths.max())), config)
        tensors = [
            ops.add_node(
                GatherRows(x.shape[1]), [Binding(f"x{index}", 0), Binding("rows")], x.shape[1], False
            )
            for index, x in enumerate(inputs)
        ]
        output = function(ops, *tensors)
        ops.add_output("output", output)
        layout = layout or BatchLayout.from_lengths(lengths)
        row_count = len(lengths) if output.pooled else layout.get_row_count(pooled=False)
        arrays |= {"output": np.zeros((row_count, output.size), np.float32), "position_ids": POSITIONS}
        for index, x in enumerate(inputs):
            arrays |= {f"x{index}": np.float32(x), "rows": np.arange(len(x), dtype=np.int32)}
        arrays = {name: copy_guarded(array) for name, array in arrays.items()}
        Runner(2).run_program(Program(ops.nodes, target), arrays, layout)
        return arrays["output"]

    return run_function


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32).astype(np.float64)


def split_sequences(x, lengths=LENGTHS):
    return np.split(x, lengths.cumsum()[:-1])


def make_config(data_type, size, rotated=False, components=(), **settings):
    statistics = {"layer": np.float32([np.zeros(size), np.ones(size), *components])}
    float_layers = ("layer",) * (data_type == "int16")
    config = EngineConfig(
        "int8", float_layers=float_layers, rotated=rotated, statistics=statistics, **settings
    )
    return FP32 if data_type == "fp32" else config


def apply_linear(ops, x):
    return ops.linear(x, "layer")


@pytest.mark.parametrize(
    ("data_type", "input_size", "output_size", "rotated", "tolerance"),
    [
        ("fp32", 37, 13, False, 1e-5),
        ("int16", 261, 7, False, 2e-3),
        ("int8", 1, 1, False, 0.05),
        ("int8", 261, 25, False, 0.06),
        ("int8", 150, 25, True, 0.06),
    ],
)
def test_linear_matches_numpy_for_tokens_of_any_magnitude(
    run_ops, data_type, input_size, output_size, rotated, tolerance
):
    magnitudes = 10.0 ** np.random.default_rng(0).integers(-6, 12, (TOKEN_COUNT, 1))
    x, weight = draw_normal(TOKEN_COUNT, input_size) * magnitudes, draw_normal(output_size, input_size)
    x[3] = 0
    quantization = make_config(data_type, input_size, rotated)
    actual = run_ops(apply_linear, x, weights={"layer.weight": weight}, config=quantization)
    assert np.abs((actual - x @ weight.T) / magnitudes).max() < tolerance * input_size**0.5 * 2


@pytest.mark.parametrize("settings", [{}, {"short_sums": True, "components": 9 * draw_normal(8, 261)}])
def test_int8_sums_do_not_overflow_when_inputs_align_with_weights(run_ops, settings):
    """Each token is a row of the weights or its negative, which is the worst case for a 16-bit sum."""
    rng = np.random.default_rng(0)
    weight = rng.choice([-1.0, 1.0], (25, 261)) * (rng.random((25, 261)) < np.geomspace(0.01, 1, 25)[:, None])
    weight[:3] = [[1], [-1], [1]]
    weight[2, 2:] = 0
    x = np.resize(np.vstack([weight, -weight]), (TOKEN_COUNT, 261))
    quantization = make_config("int8", 261, **settings)
    actual = run_ops(apply_linear, x, weights={"layer.weight": weight}, config=quantization)
    assert actual == pytest.approx(x @ weight.T, rel=0.06, abs=1.5)


def test_compensated_rounding_cancels_the_weights_error_along_the_principal_components():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(500, 5)) @ rng.normal(size=(5, 300)) + 0.2 * rng.normal(size=(500, 300)))
    weight = np.float32(30 * rng.normal(size=(40, 300)))
    rounded = weight.copy()
    components = find_principal_components(x, np.ones(300, np.float32)) / x.std()
    CompensatedRounding.from_components(components).round_weights(rounded)
    assert np.array_equal(rounded, np.rint(rounded)) and np.abs(rounded - weight).max() <= 1
    assert (x @ (rounded - weight).T).std() < 0.5 * (x @ (np.rint(weight) - weight).T).std()


def test_leading_and_trailing_tokens_are_computed_in_int16(run_ops, target):
    x, weight = draw_normal(TOKEN_COUNT, 261), draw_normal(25, 261)
    config = make_config("int8", 261, short_sums=True, int16_token_counts=(3, 2))
    layout = BatchLayout.from_sequences(
        PackedSequences.from_lengths(LENGTHS), False, (3, 2), target.tile_size
    )
    options = {"weights": {"layer.weight": weight}, "config": config, "layout": layout}
    actual = run_ops(apply_linear, layout.select_tokens(x), **options)[layout.locate_tokens()]
    errors = np.abs(actual - x @ weight.T).max(axis=1)
    is_int16 = (POSITIONS < 3) | (np.repeat(LENGTHS - 2, LENGTHS) <= POSITIONS)
    assert errors[is_int16].max() < 0.05 < errors[~is_int16].min()
    assert errors.max() < 1.5


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_own_token(run_ops, value):
    x = draw_normal(TOKEN_COUNT, 261)
    x[20, 100] = value
    weights, quantization = {"layer.weight": draw_normal(25, 261)}, make_config("int8", 261)
    is_finite = np.isfinite(run_ops(apply_linear, x, weights=weights, config=quantization))
    assert not is_finite[20].any()
    assert np.delete(is_finite, 20, axis=0).all()


def test_a_gated_activation_and_a_residual_fuse_into_the_linear_layers(run_ops):
    x, weight, bias = draw_normal(TOKEN_COUNT, 13), draw_normal(26, 13), draw_normal(26)

    def apply_block(ops, x):
        output = ops.add(x, ops.gated_activation(*ops.split_linear(x, ["layer"], [13, 13]), "relu"))
        apply_block.nodes = ops.nodes
        return output

    gate, up = np.split(x @ weight.T + bias, 2, axis=1)
    actual = run_ops(apply_block, x, weights={"layer.weight": weight, "layer.bias": bias})
    assert actual == pytest.approx(x + gate.clip(0) * up, abs=1e-4)
    kernel_names = [type(node.kernel).__name__ for node in fuse_nodes(apply_block.nodes)]
    assert kernel_names == ["GatherRows", "Quantize", "Linear", "Linear", "StoreRows"]


def compute_gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


@pytest.mark.parametrize(
    ("kind", "quantization", "reference", "tolerance"),
    [
        ("gelu", FP32, compute_gelu, 2e-6),
        ("gelu", INT8, compute_gelu, 1e-3),
        (
            "gelu_tanh",
            FP32,
            lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
            2e-6,
        ),
        ("silu", FP32, lambda x: x * expit(x), 2e-6),
        ("tanh", FP32, np.tanh, 2e-6),
    ],
)
def test_activations_match_numpy(run_ops, kind, quantization, reference, tolerance):
    x = draw_normal(TOKEN_COUNT, 3) * 3
    x[:4] = [[0, 1e-30, -1e-30], [50, -50, 200], [-200, 1e10, -1e10], [np.nan, 4, -4]]
    actual = run_ops(lambda ops, x: ops.activation(x, kind), x, config=quantization)
    assert actual == pytest.approx(reference(x), rel=tolerance, abs=tolerance, nan_ok=True)


def test_layer_norm_is_exact_beside_a_huge_mean(run_ops):
    x = np.float64(np.float32(draw_normal(TOKEN_COUNT, 13) + 1000))
    weights = {"norm.weight": draw_normal(13), "norm.bias": draw_normal(13, seed=1)}
    expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    actual = run_ops(lambda ops, x: ops.layer_norm(x, "norm", 1e-5), x, weights=weights)
    assert actual == pytest.approx(expected * weights["norm.weight"] + weights["norm.bias"], abs=2e-3)


def test_rms_norm_applies_to_each_head_if_its_weight_has_that_size(run_ops):
    x, weight = draw_normal(TOKEN_COUNT, 3, 5), draw_normal(5)
    expected = x / np.sqrt((x**2).mean(2, keepdims=True) + 1e-6) * weight
    actual = run_ops(
        lambda ops, x: ops.rms_norm(x, "n", 1e-6), x.reshape(-1, 15), weights={"n.weight": weight}
    )
    assert actual == pytest.approx(expected.reshape(-1, 15), abs=1e-5)


def compute_attention(query, key, value, config):
    query, key, value = (x.reshape(len(x), -1, config.head_size).swapaxes(0, 1) for x in (query, key, value))
    if config.rope_theta:
        cos, sin = config.rotary.compute_tables(query.shape[1])
        query, key = (x * cos + np.roll(x, config.head_size // 2, -1) * sin for x in (query, key))
    key, value = (x.repeat(config.num_heads // config.num_kv_heads, 0) for x in (key, value))
    distance = np.arange(query.shape[1])[:, None] - np.arange(key.shape[1])
    hidden = (np.abs(distance) > (config.window or np.inf)) | (distance < 0) & config.causal
    scores = np.where(hidden, -np.inf, query @ key.mT * config.head_size**-0.5)
    return (softmax(scores, -1) @ value).swapaxes(0, 1).reshape(query.shape[1], -1)


@pytest.mark.parametrize(
    ("config", "quantization", "tolerance"),
    [
        (AttentionConfig(3, 3, 5), FP32, 1e-4),
        (AttentionConfig(3, 3, 5), INT8, 0.03),
        (AttentionConfig(2, 2, 8, window=5, rope_theta=100.0), INT8, 0.03),
        (AttentionConfig(4, 2, 6, causal=True), INT8, 0.03),
    ],
)
def test_attention_matches_numpy(run_ops, config, quantization, tolerance):
    head_counts = config.num_heads, config.num_kv_heads, config.num_kv_heads
    inputs = [
        draw_normal(TOKEN_COUNT, count * config.head_size, seed=i) for i, count in enumerate(head_counts)
    ]
    inputs[0] *= 5
    expected = [
        compute_attention(*parts, config) for parts in zip(*map(split_sequences, inputs), strict=True)
    ]
    actual = run_ops(lambda ops, *x: ops.attention(*x, config), *inputs, config=quantization)
    assert actual == pytest.approx(np.vstack(expected), abs=tolerance)


@pytest.mark.parametrize(("quantization", "tolerance"), [(FP32, 1e-4), (INT8, 0.01)])
def test_attention_with_relative_positions_matches_numpy(run_ops, quantization, tolerance):
    positions = RelativePositions("table", None, 0, "q", "k", span=8, max_distance=40)
    config = AttentionConfig(3, 3, 5, relative_positions=positions)
    weights = {f"{name}.weight": draw_normal(15, 15, seed=i) / 3 for i, name in enumerate("qk")}
    weights["table.weight"] = draw_normal(16, 15)
    tables = [(weights["table.weight"] @ weights[f"{name}.weight"].T).reshape(16, 3, 5) for name in "qk"]
    inputs = [draw_normal(TOKEN_COUNT, 15, seed=seed) for seed in range(3)]
    expected = []
    for parts in zip(*map(split_sequences, inputs), strict=True):
        query, key, value = (x.reshape(-1, 3, 5) for x in parts)
        length = len(query)
        rows = positions.compute_rows(length)[np.arange(length)[:, None] - np.arange(length) + length - 1]
        scores = (query[:, None] * (key + tables[1][rows]) + key * tables[0][rows]).sum(axis=3) / 15**0.5
        expected.append(np.einsum("ijh,jhc->ihc", softmax(scores, 1), value).reshape(length, 15))
    actual = run_ops(lambda ops, *x: ops.attention(*x, config), *inputs, weights=weights, config=quantization)
    assert actual == pytest.approx(np.vstack(expected), abs=tolerance)


@pytest.mark.parametrize("quantization", [FP32, INT8])
def test_a_shared_prefix_changes_no_bit_of_causal_attention(run_ops, monkeypatch, quantization):
    monkeypatch.setattr(batches, "PREFIX_BATCH_TOKENS", 200)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(50, size=length) for length in (37, 1, 16, 150)]
    rows = [np.r_[prompt, rng.integers(50, size=rng.integers(1, 60))] for prompt in prompts for _ in range(7)]
    ids = np.concatenate(rows).astype(np.int32)
    lengths = np.array(list(map(len, rows)), np.int32)
    layout = BatchLayout.from_sequences(PackedSequences(ids, ids, lengths), True, (20, 3), 32)
    assert layout.get_row_count(pooled=False) < 0.8 * len(ids)
    config = AttentionConfig(4, 2, 6, causal=True, window=140)
    tables = [draw_normal(50, size, seed=seed) for seed, size in enumerate(config.qkv_sizes)]

    def attend(ids, **options):
        inputs = (table[ids] for table in tables)
        return run_ops(lambda ops, *x: ops.attention(*x, config), *inputs, config=quantization, **options)

    actual = attend(layout.select_tokens(ids), lengths=lengths, layout=layout)
    np.testing.assert_array_equal(actual[layout.locate_tokens()], attend(ids, lengths=lengths))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_an_embedding_table_is_read_in_its_stored_type(run_ops, allocate_guarded, dtype):
    table = allocate_guarded(150 * 5 // 2).view(dtype).reshape(150, 5)
    table[...] = draw_normal(150, 5)
    table[0] = [np.nan, np.inf, -0.0, 1e-7, 60_000]

    def embed_positions(ops):
        ops.store.checkpoint.read_stored = {"table.weight": table}.get
        return ops.embedding("table", "position_ids")

    np.testing.assert_array_equal(run_ops(embed_positions), np.float32(table)[POSITIONS])


def test_int16_attention_does_not_overflow_on_thousands_of_equal_keys(run_ops):
    x, config = np.full((2100, 15), -3.0), AttentionConfig(3, 3, 5)
    options = {"config": INT8, "lengths": np.array([2100], np.int32)}
    assert np.abs(run_ops(lambda ops, x: ops.attention(x, x, x, config), x, **options) - x).max() < 2e-3


def test_cls_attention_equals_the_first_row_of_attention(run_ops):
    config, x = AttentionConfig(19, 19, 2), draw_normal(TOKEN_COUNT, 38)
    weights = {f"{name}.weight": draw_normal(38, 38, seed=i) / 6 for i, name in enumerate("kv")}
    weights |= {f"{name}.bias": draw_normal(38, seed=i) for i, name in enumerate("kv")}
    inputs = [x, *(x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"] for name in "kv")]
    expected = [
        compute_attention(*parts, config)[0] for parts in zip(*map(split_sequences, inputs), strict=True)
    ]
    actual = run_ops(
        lambda ops, x: ops.cls_attention(ops.pool_tokens(x, "first"), x, "k", "v", config), x, weights=weights
    )
    assert actual == pytest.approx(np.array(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("pooling", "reference"),
    [("first", lambda x: x[0]), ("last", lambda x: x[-1]), ("mean", lambda x: x.mean(0))],
)
def test_pooling_matches_numpy(run_ops, pooling, reference):
    x = draw_normal(TOKEN_COUNT, 5)
    expected = np.array([reference(part) for part in split_sequences(x)])
    assert run_ops(lambda ops, x: ops.pool_tokens(x, pooling), x) == pytest.approx(expected, abs=1e-5)


def test_softmax_pooling_matches_numpy_for_scores_far_from_zero(run_ops):
    x, scores = draw_normal(TOKEN_COUNT, 5), np.float64(np.float32(draw_normal(TOKEN_COUNT, 1) * 10 - 500))
    expected = [
        softmax(s[:, 0]) @ part for part, s in zip(split_sequences(x), split_sequences(scores), strict=True)
    ]
    assert run_ops(TracingOps.softmax_pool, x, scores) == pytest.approx(np.array(expected), abs=1e-4)


def compute_features(x, query_end):
    query, passage = x[1:query_end], x[query_end + 1 : -1]
    cosines = (query / np.linalg.norm(query, axis=1)[:, None]) @ (passage.T / np.linalg.norm(passage, axis=1))
    ranked = np.sort(np.pad(cosines, ((0, 0), (0, 2))), axis=1)
    match, second, opening = ranked[:, -1], ranked[:, -2], cosines[:, :16].max(axis=1, initial=0)

    def compute_mean(values):
        return values.sum(axis=0) / max(len(values), 1)

    vectors = x[0], compute_mean(passage), compute_mean(query), compute_mean(query * match[:, None])
    means = map(compute_mean, (match, match**2, match**4, second, opening, compute_mean(cosines.T)))
    extremes = match.min(initial=1), match.max(initial=0), compute_mean(cosines.max(axis=0, initial=0))
    return np.hstack([*vectors, *means, *extremes])


def test_probe_features_match_numpy(run_ops):
    x = draw_normal(TOKEN_COUNT, 5)
    query_ends = np.random.default_rng(0).integers(0, LENGTHS + 1, dtype=np.int32)

    def extract_features(ops, x):
        operands = [x, Binding("query_ends", pooled=True)]
        return ops.add_node(ProbeFeatures(5), operands, 20 + SUMMARY_COUNT, pooled=True)

    expected = list(map(compute_features, split_sequences(x), query_ends, strict=True))
    assert run_ops(extract_features, x, query_ends=query_ends) == pytest.approx(np.array(expected), abs=1e-5)


def test_weights_of_another_shape_are_refused_before_any_kernel_runs(run_ops):
    with pytest.raises(ResiftError, match=r"layer .* \(4, 6\), but config.json implies \(4, 5\)"):
        run_ops(apply_linear, draw_normal(TOKEN_COUNT, 5), weights={"layer.weight": np.ones((4, 6))})


@pytest.mark.parametrize("window", [-64, 0.5, 2**40])
def test_a_window_that_is_no_valid_loop_bound_is_refused(window):
    with pytest.raises(ResiftError, match=f"window={window}"):
        AttentionConfig(2, 2, 8, window=window)
