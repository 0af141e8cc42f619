"""Every family on every engine gives transformers' logits."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
import transformers
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from resift import Reranker, ResiftError
from resift.engines.native.backend import NativeBackend
from resift.engines.openvino.ops import GraphOps
from resift.engines.openvino.runtime import compile_graph
from resift.engines.prefix_batching import find_prefixes_to_share
from resift.engines.torch import attention
from resift.engines.torch.cuda_graphs import make_padded_buffers, view_padded_buffers
from resift.engines.torch.ops import TorchOps
from resift.engines.torch.packed import PackedBatch
from resift.engines.torch.weights import DeviceWeights
from resift.models.loading import load_model
from resift.models.ops import RelativePositions
from resift.models.options import ModelOptions

GPUS = [
    name for name, module in {"cuda": torch.cuda, "mps": torch.backends.mps}.items() if module.is_available()
]
ENGINE_DEVICES = [("native", "cpu"), ("openvino", "cpu"), *product(["torch", "transformers"], ["cpu", *GPUS])]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "bert": ("bert", {}),
    "bert-relu": ("bert", {"hidden_act": "relu"}),
    "bert-one-layer": ("bert", {"num_hidden_layers": 1, "hidden_act": "gelu_new"}),
    "electra": ("electra", {}),
    "roberta": ("roberta", {}),
    "xlm-roberta": ("xlm-roberta", {}),
    "distilbert": ("distilbert", {}),
    "modernbert-first": ("modernbert", {"classifier_pooling": "cls", "hidden_activation": "silu"}),
    "modernbert-mean": (
        "modernbert",
        {"classifier_pooling": "mean", "attention_bias": True, "norm_bias": True},
    ),
    "deberta-v3": ("deberta-v2", {}),
    "deberta-unshared": (
        "deberta-v2",
        {
            "position_buckets": -1,
            "max_relative_positions": 12,
            "norm_rel_ebd": "none",
            "share_att_key": False,
            "position_biased_input": True,
            "type_vocab_size": 2,
        },
    ),
    "gte": ("gte", {}),
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
}
PAIRS = make_random_pairs()
LONG_QUERIES = [passage for _, passage in make_random_pairs([30, 25], seed=1)]
SHARED_PREFIX_PAIRS = [(query, passage) for query in LONG_QUERIES for _, passage in PAIRS]


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    family, settings = VARIANTS[request.param]
    directory = save_tiny_model(tmp_path_factory.mktemp(request.param), family, **settings)
    return directory, compute_reference_outputs(directory, PAIRS)[:, 0]


@pytest.mark.parametrize(("engine", "device"), ENGINE_DEVICES)
def test_fp32_matches_alone_and_in_a_mixed_batch(case, engine, device):
    directory, expected = case
    reranker = Reranker(directory, engine=engine, device=device, precision="fp32", long="truncate")
    assert expected.std() > 0.01
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)
    np.testing.assert_allclose([reranker.logits([pair])[0] for pair in PAIRS], expected, atol=1e-4)


@pytest.mark.parametrize(("engine", "device"), [x for x in ENGINE_DEVICES if x[0] != "transformers"])
@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3"], indirect=True)
def test_shared_prefixes_change_no_logit(case, engine, device):
    directory, _ = case
    expected = compute_reference_outputs(directory, SHARED_PREFIX_PAIRS)[:, 0]
    reranker = Reranker(directory, engine=engine, device=device, precision="fp32")
    sequences = reranker.scorer.model.tokenizer(SHARED_PREFIX_PAIRS).sequences
    assert find_prefixes_to_share(reranker.scorer.model.architecture, sequences)
    np.testing.assert_allclose(reranker.logits(SHARED_PREFIX_PAIRS), expected, atol=1e-4)


@pytest.mark.parametrize("case", ["qwen2"], indirect=True)
def test_padding_for_cuda_graphs_keeps_shared_prefixes(case, monkeypatch):
    """FlashAttention is replaced by attention per sequence that leaves NaN in the padding tokens."""

    def run_flash_attention(batch, query, key, value, dropout, window_bounds):
        output = torch.full_like(query, torch.nan)
        for start, stop in pairwise(batch.cu_seqlens.unique().tolist()):
            mask = torch.ones(stop - start, stop - start).tril().triu(-(window_bounds[0] or stop)).bool()
            heads = (x[start:stop].transpose(0, 1) for x in (query, key, value))
            output[start:stop] = scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1)
        return output

    monkeypatch.setattr(attention, "supports_flash_attention", lambda *_: True)
    monkeypatch.setattr(attention, "_run_flash_attention", run_flash_attention)
    model = load_model(ModelOptions(str(case[0])))
    sequences = model.tokenizer(SHARED_PREFIX_PAIRS).sequences
    prefixes = find_prefixes_to_share(model.architecture, sequences)
    token_count, buffers = make_padded_buffers(sequences, prefixes, pinned=False)
    batch = view_padded_buffers(buffers, token_count, model.max_length)
    assert len(prefixes.distinct_tokens) < len(batch.distinct_tokens) < token_count
    ops = TorchOps(DeviceWeights(model.checkpoint, torch.device("cpu"), torch.float32), batch)
    outputs = model.architecture.head(ops, model.architecture.encode_sequences(ops))[: len(sequences)]
    np.testing.assert_allclose(outputs, compute_reference_outputs(case[0], SHARED_PREFIX_PAIRS), atol=1e-4)


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", torch.bfloat16), ("deberta-v2", torch.float16)])
def test_16_bit_weights_stay_16_bit_and_compute_in_fp32(tmp_path, family, dtype):
    directory = save_tiny_model(tmp_path, family, edit=lambda model: model.to(dtype))
    expected = compute_reference_outputs(directory, PAIRS)[:, 0]
    for engine in ("native", "openvino", "torch"):
        reranker = Reranker(directory, engine=engine, device="cpu", precision="fp32")
        np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4, err_msg=engine)

    model = reranker.scorer.model
    weights = DeviceWeights(model.checkpoint, torch.device("cpu"), torch.float32)
    batch = PackedBatch.from_sequences(model.tokenizer(PAIRS).sequences, torch.device("cpu"))
    model.architecture.encode_sequences(TorchOps(weights, batch))
    assert {x.dtype for x in weights.tensors.values() if x.ndim == 2} == {dtype}

    ops = GraphOps(model.checkpoint, model.max_length, "fp32")
    compiled = compile_graph(ops.build_graph([model.architecture.encode_sequences(ops)]))
    constant_bitwidths = {
        node.get_output_element_type(0).bitwidth
        for node in compiled.get_runtime_model().get_ops()
        if node.get_rt_info()["layerType"].astype(str) == "Const"
        and list(node.get_output_shape(0))[-1:] == [32]
        and np.prod(list(node.get_output_shape(0))) >= 32 * 32
    }
    assert constant_bitwidths == {16}


@pytest.mark.parametrize(("span", "max_distance"), [(256, 512), (16, 512), (33, 100), (12, None)])
def test_relative_position_rows_match(span, max_distance):
    distances = torch.arange(-2047, 2048)
    buckets = make_log_bucket_position(distances, span, max_distance) if max_distance else distances
    positions = RelativePositions("embedding", None, 0, "query", "key", span, max_distance)
    np.testing.assert_array_equal(positions.compute_rows(2048), (buckets + span).clamp(0, 2 * span - 1))


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("engine", ["torch", "transformers"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.02), ("bf16", 0.08)])
def test_half_precision_is_within_tolerance(case, engine, device, precision, tolerance):
    directory, expected = case
    reranker = Reranker(directory, engine=engine, device=device, precision=precision, long="truncate")
    # On CUDA, a shape is captured on its second call and replayed from then on, here with other inputs.
    for shift in range(4):
        logits = reranker.logits(PAIRS[shift:] + PAIRS[:shift])
        np.testing.assert_allclose(logits, np.roll(expected, -shift), atol=tolerance)
    rounded = torch.from_numpy(logits).half().float().numpy()
    assert (rounded != logits).any(), "the final logit must be computed in fp32"


def test_native_int8_is_close_and_independent_of_the_batch(case):
    directory, expected = case
    model = load_model(ModelOptions(str(directory)))
    backend = NativeBackend("native", model, "cpu", None)
    engine = backend.build_engine(next(backend.iterate_configs("int8")))
    logits, _ = engine.compute_logits(model.tokenizer(PAIRS).sequences)
    assert 1e-5 < np.abs(logits - expected).mean() < 0.2 * expected.std()
    separate = [engine.compute_logits(model.tokenizer([pair]).sequences)[0][0] for pair in PAIRS]
    np.testing.assert_array_equal(separate, logits)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_gradients_match(case, device):
    directory, _ = case
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(directory).eval()
    queries, passages = map(list, zip(*PAIRS, strict=True))
    batch = transformers.AutoTokenizer.from_pretrained(directory)(
        queries, passages, padding=True, return_tensors="pt"
    )
    reference(**batch).logits.square().sum().backward()

    model = load_model(ModelOptions(str(directory)))
    weights = DeviceWeights(model.checkpoint, torch.device(device), torch.float32, trainable=True)
    ops = TorchOps(
        weights, PackedBatch.from_sequences(model.tokenizer(PAIRS).sequences, torch.device(device))
    )
    model.architecture.head(ops, model.architecture.encode_sequences(ops)).square().sum().backward()
    for name, weight in reference.named_parameters():
        torch.testing.assert_close(
            weights.tensors[name].grad.cpu(), weight.grad, atol=1e-3, rtol=1e-3, msg=name
        )


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_another_architecture_runs_through_transformers(tmp_path, device):
    directory = save_tiny_model(tmp_path, "mpnet")
    reranker = Reranker(directory, device=device, precision="fp32", max_length=128)
    assert reranker.info.engine == "transformers"
    np.testing.assert_allclose(
        reranker.logits(PAIRS), compute_reference_outputs(directory, PAIRS)[:, 0], atol=1e-4
    )
    (hit,) = reranker.rerank("tea", ["wind " * 300])
    assert not hit.truncated and 0 < hit.span[1] - hit.span[0] < 128 * 5
    assert Reranker(directory, device=device).info.error_share < 0.04
    for engine in ("native", "openvino"):
        with pytest.raises(ResiftError, match=r"Only the transformers engine.*mpnet"):
            Reranker(directory, engine=engine)


def test_auto_selects_an_available_gpu(tiny_model):
    info = Reranker(tiny_model).info
    assert (info.engine, info.device) == (("torch", GPUS[0]) if GPUS else ("openvino", "cpu"))
    with pytest.raises(ResiftError, match="cannot use the device 'cuda:99'"):
        Reranker(tiny_model, device="cuda:99")
