"""The GPU code paths, on a CPU. `benchmarks/gpu_parity.py` runs them on a GPU."""

import numpy as np
import pytest
import torch
from tiny import compute_reference_outputs, make_random_pairs

from resift import Reranker
from resift.engines.torch import attention, backend, packed
from resift.engines.torch.training_graphs import pad_to_bucket
from resift.inputs.sequences import PackedSequences

PAIRS = make_random_pairs()


@pytest.fixture
def install_fake_gpu(monkeypatch, tmp_path):
    """`mps` becomes the CPU, with a fault applied to its outputs in some precisions."""

    def install(faults):
        build_engine = backend.build_engine

        def build_faulty_engine(name, model, device, precision):
            engine = build_engine(name, model, torch.device("cpu"), "fp32")
            if device.type != "cpu" and precision in faults:
                run_encoder = engine.run_encoder
                engine.run_encoder = lambda batch: (faults[precision](run_encoder(batch).outputs), None)
            return engine

        monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(backend, "is_device_usable", lambda device: True)
        monkeypatch.setattr(backend, "build_engine", build_faulty_engine)

    return install


def raise_kernel_error(outputs):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("faults", "precision", "expected"),
    [
        ({}, "auto", ("mps", "fp16")),
        ({}, "fp32", ("mps", "fp32")),
        ({"fp32": lambda x: x + 0.1}, "auto", ("cpu", "fp32")),
        ({"fp32": lambda x: x * np.nan}, "fp32", ("cpu", "fp32")),
        ({"fp32": raise_kernel_error}, "fp16", ("cpu", "fp32")),
        ({"fp16": lambda x: x + 1}, "fp16", ("mps", "fp32")),
        ({"fp16": raise_kernel_error}, "auto", ("mps", "fp32")),
    ],
)
def test_faulty_gpu_falls_back(tiny_model, install_fake_gpu, caplog, faults, precision, expected):
    install_fake_gpu(faults)
    for _ in range(2):  # The second load reads the cached result.
        caplog.clear()
        reranker = Reranker(tiny_model, device="mps", precision=precision)
        assert (reranker.info.device, reranker.info.precision) == expected
        assert ("Falling back" in caplog.text) == bool(faults)
    np.testing.assert_allclose(
        reranker.logits(PAIRS), compute_reference_outputs(tiny_model, PAIRS)[:, 0], atol=1e-4
    )


def test_flash_attention_operator_accepts_arguments_and_is_differentiable(monkeypatch):
    """The operator is private to PyTorch. Meta tensors check its schema without a GPU."""
    monkeypatch.setattr(attention, "supports_flash_attention", lambda *_: True)
    batch = packed.PackedBatch.from_sequences(
        PackedSequences.from_lengths(np.array([3, 5], np.int32)), torch.device("meta")
    )
    x = torch.empty(8, 2, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    windowed = attention.compute_attention(batch, x, x, x, (4, 4), 0.1)
    pooled = attention.compute_cls_attention(batch, x[:2], x, x, 0)
    for output, row_count in ((windowed, 8), (pooled, 2)):
        assert output.shape == (row_count, 2, 16)
        assert output.grad_fn.name().startswith("FlashAttentionBackward")


@pytest.mark.parametrize("max_length", [5, 32, 512, 8192])
def test_bucket_padding_keeps_sequences_and_valid_lengths(max_length):
    generator = np.random.default_rng(0)
    for count in generator.integers(1, 300, 100):
        lengths = generator.integers(1, max_length + 1, count, dtype=np.int32)
        padded = pad_to_bucket(PackedSequences.from_lengths(lengths), max_length)
        assert padded.lengths[:count].tolist() == lengths.tolist()
        assert len(padded) > count
        assert 1 <= padded.lengths.min() <= padded.lengths.max() <= max_length
        assert len(padded.input_ids) == padded.lengths.sum()
