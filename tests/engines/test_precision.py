"""The self-check, its cache, and int8."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, partialmethod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_random_pairs, save_tiny_model

from resift import Reranker, ResiftError
from resift.engines import precision as precision_search
from resift.engines.base import FP32, EngineConfig
from resift.engines.native.backend import NativeBackend
from resift.engines.openvino.backend import OpenVinoBackend
from resift.engines.openvino.engine import OpenVinoEngine
from resift.engines.openvino.int8 import measure_ranges
from resift.engines.quantization import compute_pair_safe_scales
from resift.models.loading import load_model
from resift.models.options import ModelOptions

INT8_ENGINES = ["native", "openvino"]
PAIRS = make_random_pairs(range(5, 65))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def measure_relative_error(reranker):
    expected = Reranker(reranker.info.model, precision="fp32").logits(PAIRS)
    return np.abs(reranker.logits(PAIRS) - expected).mean() / expected.std()


@pytest.mark.parametrize(
    ("family", "step"), [("bert", 1), ("electra", 1), ("modernbert", 1), ("qwen3", 6), ("deberta-v2", 6)]
)
def test_openvino_int8_is_close_to_fp32(tmp_path, family, step):
    model = load_model(ModelOptions(str(save_tiny_model(tmp_path, family))))
    sequences = model.tokenizer(PAIRS[::step]).sequences
    int8 = EngineConfig("int8", statistics=measure_ranges(model, sequences))
    expected, actual = (OpenVinoEngine(model, x, 1).compute_logits(sequences)[0] for x in (FP32, int8))
    assert 1e-5 < np.abs(actual - expected).mean() < 0.2 * expected.std()


@given(st.integers(0, 999), st.integers(2, 33))
def test_adjacent_weights_cannot_overflow_int16(seed, input_size):
    weight = np.random.default_rng(seed).standard_t(3, (8, input_size)).astype(np.float32)
    scales = compute_pair_safe_scales(weight)[:, None]
    integers = np.rint(weight / scales)
    assert np.abs(integers).max() <= 127
    assert np.abs(integers[:, 0:-1:2] + integers[:, 1::2]).max() * 255 < 2**15
    assert (np.abs(integers * scales - weight) <= scales * 0.501).all()


@pytest.fixture
def outlier_model(tmp_path, monkeypatch):
    def add_outliers(model):
        # A tenth of the channels are huge and unused, so one shared scale rounds the others to 0.
        layer = model.bert.encoder.layer[1]
        layer.intermediate.dense.weight[:5] *= 3000
        layer.output.dense.weight[:, :5] = 0

    monkeypatch.setattr(precision_search, "MIN_HIDDEN_SIZE", 0)
    return save_tiny_model(tmp_path, "bert", edit=add_outliers)


def test_openvino_leaves_a_layer_with_outlier_channels_in_float(outlier_model):
    info = Reranker(outlier_model, precision="int8", engine="openvino").info
    assert info.float_layers[0] == "bert.encoder.layer.1.output.dense"
    assert measure_relative_error(Reranker(outlier_model, engine="openvino")) < 0.04


def test_native_int8_rescales_outlier_channels(outlier_model):
    reranker = Reranker(outlier_model, precision="int8", engine="native")
    assert reranker.info.error_share <= 0.04
    # Random words are unlike the calibration text, and a hidden size of 32 averages out little error.
    assert measure_relative_error(reranker) < 0.08


@pytest.mark.parametrize("engine", INT8_ENGINES)
def test_auto_rejects_int8_for_an_ill_conditioned_model(tmp_path, caplog, engine):
    def scale_weights(model):
        for weight in model.bert.encoder.parameters():
            weight.mul_(4)

    directory = save_tiny_model(tmp_path, "bert", edit=scale_weights, hidden_size=128, num_hidden_layers=4)
    reranker = Reranker(directory, engine=engine)
    assert reranker.info.precision != "int8"
    assert measure_relative_error(reranker) < 0.04
    assert measure_relative_error(Reranker(directory, precision="int8", engine=engine)) > 0.04
    assert "Use precision auto" in caplog.text


@pytest.mark.parametrize("engine", INT8_ENGINES)
def test_the_selection_is_cached_and_a_damaged_cache_is_rebuilt(tiny_model, cache, engine):
    load_reranker = partial(Reranker, tiny_model, precision="int8", engine=engine)
    first = load_reranker()
    (file,) = cache.glob("precision/*.npz")
    modified_time = file.stat().st_mtime_ns
    second = load_reranker()
    assert second.info == first.info
    np.testing.assert_array_equal(second.logits(PAIRS), first.logits(PAIRS))
    assert file.stat().st_mtime_ns == modified_time
    file.write_bytes(file.read_bytes()[:500])
    assert load_reranker().info.error == pytest.approx(first.info.error, rel=0.2)
    assert file.stat().st_size > 500


def test_changed_weights_are_checked_again(tiny_model, tmp_path, cache):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    old_fingerprint = Reranker(directory).info.fingerprint
    save_tiny_model(directory, "bert", edit=lambda model: model.classifier.bias.add_(1))
    assert Reranker(directory).info.fingerprint != old_fingerprint
    assert len(list(cache.glob("precision/*.npz"))) == 2


def test_a_cache_that_cannot_be_written_is_optional(tiny_model, cache):
    cache.write_text("a file, not a directory")
    assert np.isfinite(Reranker(tiny_model).logits(PAIRS)).all()


def test_a_read_only_cache_is_still_read(tiny_model, cache, monkeypatch, caplog):
    Reranker(tiny_model)
    monkeypatch.setattr(os, "access", lambda *_: False)  # File permissions do not apply to root.
    with caplog.at_level("INFO", "resift"):
        caplog.clear()
        Reranker(tiny_model)
    assert "done once" not in caplog.text


def test_two_processes_check_once(cli, tiny_model, cache):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: cli("info", "--model", tiny_model, "--json"), range(2)))
    assert runs[0].stdout == runs[1].stdout != ""
    assert sum("done once" in run.stderr for run in runs) == 1


def test_openvino_is_accurate_with_avx2_alone(run_script, minilm):
    source = "import resift; print(resift.Reranker(engine='openvino').info.error)"
    assert float(run_script(source, ONEDNN_MAX_CPU_ISA="AVX2")) <= 0.08


@pytest.mark.parametrize(
    ("has_amx", "precision", "expected"),
    [(False, "auto", "native"), (False, "fp32", "openvino"), (True, "auto", "openvino")],
)
def test_auto_selects_the_native_engine_for_int8_without_amx(
    wide_model, monkeypatch, has_amx, precision, expected
):
    monkeypatch.setattr("resift.engines.registry.has_amx", lambda: has_amx)
    info = Reranker(wide_model, device="cpu", precision=precision).info
    assert info.engine == expected
    assert info.error_share <= 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [({"precision": "bf16"}, "precision='bf16'.*native.*auto"), ({"device": "cuda"}, "native.*cuda.*auto")],
)
def test_the_native_engine_refuses_what_it_cannot_run(tiny_model, options, message):
    with pytest.raises(ResiftError, match=message):
        Reranker(tiny_model, engine="native", **options)


def test_auto_keeps_a_narrow_model_in_fp32(tiny_model):
    info = Reranker(tiny_model, device="cpu").info
    assert (info.precision, info.reason) == ("fp32", "the hidden size is under 128")


def test_equal_weights_share_one_selection(wide_model, tmp_path, cache):
    copy = shutil.copytree(wide_model, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"transformers_version": "4.50.0"}))
    (copy / "vocab.txt").write_text("unused")
    first, second = (Reranker(model, device="cpu", max_length=64) for model in (wide_model, copy))
    assert first.info.fingerprint != second.info.fingerprint
    assert len(list(cache.glob("precision/*.npz"))) == 1
    np.testing.assert_array_equal(first.logits(PAIRS), second.logits(PAIRS))


@pytest.mark.parametrize("engine", INT8_ENGINES)
def test_the_selection_depends_on_no_clock_thread_count_or_long(wide_model, tmp_path, monkeypatch, engine):
    def load_uncached(name, **options):
        monkeypatch.setenv("RESIFT_CACHE", str(tmp_path / name))
        reranker = Reranker(wide_model, device="cpu", max_length=64, engine=engine, **options)
        [file] = (tmp_path / name).glob("precision/*.npz")
        return file.name, reranker.info.precision, reranker.info.float_layers, reranker.logits(PAIRS[:8])

    *expected_selection, expected_logits = load_uncached("first", threads=2)
    for clock in ("process_time", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: 0.0)
    *selection, logits = load_uncached("second", threads=1, long="truncate")
    assert selection == expected_selection
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)


@pytest.mark.parametrize("failing", [("bf16", "fp16"), ("bf16", "fp16", "int8")])
def test_a_candidate_that_fails_to_build_is_skipped(wide_model, cache, monkeypatch, failing):
    def build_or_fail(build_engine, backend, config):
        if config.precision in failing:
            raise RuntimeError("could not create a primitive descriptor")
        return build_engine(backend, config)

    for backend_type in (NativeBackend, OpenVinoBackend):
        build_engine = partialmethod(partial(build_or_fail, backend_type.build_engine))
        monkeypatch.setattr(backend_type, "build_engine", build_engine)
    monkeypatch.setattr(OpenVinoBackend, "_list_half_precisions", lambda _: ["bf16", "fp16"])
    reranker = Reranker(wide_model, device="cpu", max_length=32)
    assert reranker.info.precision not in failing
    assert np.isfinite(reranker.logits(PAIRS[:4])).all()
    with pytest.raises(ResiftError, match=f"precision='{failing[-1]}' does not run"):
        Reranker(wide_model, device="cpu", max_length=32, precision=failing[-1])
