"""Whole models on the native engine. Forks, interrupts and exits are in ../test_processes.py."""

import gc
import json
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny import compute_reference_outputs, make_random_pairs, save_tiny_model

from resift import Reranker, ResiftError
from resift.engines.base import FP32
from resift.engines.native import backend, batches
from resift.engines.native.engine import HiddenStates, NativeEngine
from resift.engines.native.runtime import Runner
from resift.engines.openvino.engine import OpenVinoEngine
from resift.inputs.sequences import PackedSequences
from resift.models.checkpoint import MERGER_FILE
from resift.models.loading import load_model
from resift.models.merger import Merger
from resift.models.options import ModelOptions

PAIRS = make_random_pairs([0, 1, 500, *range(2, 120, 3)])
ODD_SIZES = {"hidden_size": 42, "num_attention_heads": 3, "intermediate_size": 37, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(ModelOptions(str(tiny_model)))


@pytest.fixture(scope="module")
def expected(tiny_model):
    return compute_reference_outputs(tiny_model, PAIRS)[:, 0]


@pytest.fixture(scope="module")
def configs(model):
    """fp32, plain int8, and int8 with a rotation and int16 layers."""
    plain, *_, mixed = create_backend(model).iterate_configs("int8")
    assert mixed.rotated and mixed.float_layers
    return {"fp32": FP32, "int8": plain, "mixed": mixed}


def create_backend(model, thread_count=2):
    return backend.NativeBackend("native", model, "cpu", thread_count)


def compute_logits(engine, pairs=PAIRS):
    return engine.compute_logits(engine.model.tokenizer(pairs).sequences)[0]


@pytest.mark.parametrize("config_name", ["fp32", "int8", "mixed"])
def test_a_logit_is_bit_identical_in_any_batch_and_with_any_thread_count(model, configs, config_name):
    engine = create_backend(model, 1).build_engine(configs[config_name])
    expected = np.concatenate([compute_logits(engine, [pair]) for pair in PAIRS])
    rng = np.random.default_rng(0)
    for thread_count in (1, 2, 3, 8):
        engine = create_backend(model, thread_count).build_engine(configs[config_name])
        for pair_count in (1, 2, 7, 150):
            indices = rng.integers(len(PAIRS), size=pair_count)
            actual = compute_logits(engine, [PAIRS[index] for index in indices])
            np.testing.assert_array_equal(actual, expected[indices])


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_odd_sizes_and_lengths_past_512_match_transformers(tmp_path, allocate_guarded, family):
    directory = save_tiny_model(tmp_path, family, max_position_embeddings=1301, **ODD_SIZES)
    pairs = make_random_pairs([0, 507, 1, 2000, 770, 30])
    expected = compute_reference_outputs(directory, pairs, 1301)[:, 0]
    native = create_backend(load_model(ModelOptions(str(directory), max_length=1301, long="truncate")))
    np.testing.assert_allclose(compute_logits(native.build_engine(FP32), pairs), expected, atol=1e-4)
    int8 = native.build_engine(next(native.iterate_configs("int8")))
    assert np.abs(compute_logits(int8, pairs) - expected).mean() < 0.2 * expected.std()


def test_every_target_runs_a_model_between_guard_pages(model, configs, expected, target, allocate_guarded):
    np.testing.assert_allclose(compute_logits(NativeEngine(model, FP32, 2, target)), expected, atol=1e-4)
    engine = NativeEngine(model, configs["int8"], 2, target)
    logits = compute_logits(engine)
    assert 1e-5 < np.abs(logits - expected).mean() < 0.1 * expected.std()

    windows = model.tokenizer(PAIRS)
    states, features = engine.run_blocks(windows.sequences, windows.query_ends, None, range(1))
    assert np.isfinite(features).all()
    np.testing.assert_array_equal(engine.run_final_blocks(windows.sequences, states, 1), logits)


def test_a_decoder_gives_bit_identical_logits_with_a_shared_prefix_and_by_blocks(
    tmp_path, allocate_guarded, monkeypatch
):
    monkeypatch.setattr(batches, "PREFIX_BATCH_TOKENS", 300)
    model = load_model(ModelOptions(str(save_tiny_model(tmp_path, "qwen3"))))
    native = create_backend(model)
    engine = native.build_engine(replace(next(native.iterate_configs("int8")), int16_token_counts=(4, 3)))
    pairs = [(query, passage) for query in ("tea " * 30, "red", "") for _, passage in PAIRS[:14]]
    windows = model.tokenizer(pairs)
    sequences = windows.sequences
    assert engine.plan_batches(sequences).get_row_count(pooled=False) < len(sequences.input_ids) - 200
    logits = compute_logits(engine, pairs)
    np.testing.assert_array_equal(np.concatenate([compute_logits(engine, [pair]) for pair in pairs]), logits)

    states, _ = engine.run_blocks(sequences, windows.query_ends, None, range(3))
    kept = np.arange(1, len(sequences), 2)
    states = states._replace(rows=states.rows[sequences.get_token_indices(kept)])
    np.testing.assert_array_equal(
        engine.run_final_blocks(sequences.select_rows(kept), states, 3), logits[kept]
    )


@pytest.mark.parametrize("kind", ["attention", "transformer"])
def test_a_merger_matches_openvino(tiny_model, tmp_path, allocate_guarded, kind):
    directory = shutil.copytree(tiny_model, tmp_path / "model")
    model = load_model(ModelOptions(str(directory)))
    rng = np.random.default_rng(0)
    weights = Merger(kind, 10).initialize_weights(model.checkpoint, model.architecture.head, 0)
    weights = {name: np.float32(x + rng.normal(0, 0.2, x.shape)) for name, x in weights.items()}
    (directory / MERGER_FILE).parent.mkdir()
    save_file(weights, directory / MERGER_FILE)
    settings = {"resift": {"long": "learned", "merger": {"kind": kind, "size": 10}}}
    (directory / "config.json").write_text(json.dumps(model.checkpoint.config | settings))

    def score_pairs(pairs=PAIRS, **options):
        return Reranker(directory, max_length=16, **options).logits(pairs)

    expected = score_pairs(engine="openvino", precision="fp32")
    assert np.abs(expected - score_pairs(engine="native", precision="fp32", long="max")).max() > 0.01
    np.testing.assert_allclose(score_pairs(engine="native", precision="fp32"), expected, atol=1e-4)
    logits = score_pairs(engine="native", precision="int8")
    assert np.abs(logits - expected).mean() < 0.1 * expected.std()
    np.testing.assert_array_equal(score_pairs(PAIRS[5:8], engine="native", precision="int8"), logits[5:8])


@pytest.mark.parametrize(
    ("name", "value"),
    [("input_ids", -1), ("input_ids", 2**31 - 1), ("token_type_ids", -1), ("token_type_ids", 2)],
)
def test_an_id_out_of_range_is_refused_before_any_kernel_runs(model, monkeypatch, name, value):
    engine = create_backend(model).build_engine(FP32)
    monkeypatch.delattr(Runner, "run_program")
    sequences = model.tokenizer(PAIRS).sequences
    getattr(sequences, name)[-1] = value
    with pytest.raises(ResiftError, match=f"{name} holds {value},"):
        engine.compute_logits(sequences)


def test_the_first_index_past_each_table_is_refused_before_any_kernel_runs(model, monkeypatch):
    engine = create_backend(model).build_engine(FP32)
    monkeypatch.delattr(Runner, "run_program")
    sequences = PackedSequences.from_lengths(np.int32([2]))
    vocab_size = model.checkpoint.config["vocab_size"]
    with pytest.raises(ResiftError, match=f"input_ids holds {vocab_size},"):
        engine.compute_logits(replace(sequences, input_ids=np.int32([0, vocab_size])))
    with pytest.raises(ResiftError, match="position_ids holds 512,"):
        engine.compute_logits(PackedSequences.from_lengths(np.int32([3, 513])))
    with pytest.raises(ResiftError, match="state_rows holds 2,"):
        engine.run_final_blocks(sequences, HiddenStates(np.zeros((2, 32), np.float32), np.int32([0, 2])), 1)


@pytest.mark.parametrize(
    ("lengths", "message"), [([4, 0], "length of 0"), ([5], "must be 5 "), ([3], "must be 3 ")]
)
def test_lengths_that_do_not_match_the_ids_are_refused(model, lengths, message):
    ids = np.zeros(4, np.int32)
    with pytest.raises(ValueError, match=message):
        create_backend(model).build_engine(FP32).compute_logits(PackedSequences(ids, ids, np.int32(lengths)))


def test_query_ends_out_of_range_read_no_other_memory(model, allocate_guarded):
    sequences = PackedSequences.from_lengths(np.int32([5, 1, 40, 9]))
    query_ends = np.int32([-(2**31), 2**31 - 1, -1, 10_000])
    _, features = create_backend(model).build_engine(FP32).run_blocks(sequences, query_ends, None, range(1))
    assert np.isfinite(features).all()


def test_eight_threads_on_one_reranker_get_the_logits_of_serial_calls(tiny_model):
    reranker = Reranker(tiny_model, engine="native", precision="int8", threads=3)
    batches = [make_random_pairs(range(0, 5 * seed + 1, 3), seed) for seed in range(48)]
    with ThreadPoolExecutor(8) as pool:
        actual = np.concatenate(list(pool.map(reranker.logits, batches)))
    np.testing.assert_array_equal(actual, np.concatenate(list(map(reranker.logits, batches))))


def test_an_engine_is_collected_while_another_runs_the_same_kernels(model, allocate_guarded):
    native = create_backend(model)
    engine = native.build_engine(FP32)
    expected = compute_logits(engine)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            other_engine = native.build_engine(FP32)
            compute_logits(other_engine)
            reference = weakref.ref(other_engine)
            future = pool.submit(compute_logits, engine, PAIRS * 10)
            del other_engine
            gc.collect()
            assert reference() is None
            np.testing.assert_array_equal(future.result(), np.tile(expected, 10))


def test_a_cpu_without_a_target_falls_back_to_openvino(wide_model, monkeypatch):
    monkeypatch.setattr(backend, "find_host_target", lambda: None)
    reranker = Reranker(wide_model, device="cpu")
    assert isinstance(reranker.scorer.engine, OpenVinoEngine)
    assert np.isfinite(reranker.logits(PAIRS[:2])).all()
    for precision in ("auto", "int8", "fp32"):
        with pytest.raises(ResiftError, match=r"native engine needs.*AVX2.*auto"):
            Reranker(wide_model, engine="native", precision=precision)


def test_a_cached_start_compiles_nothing_and_imports_no_other_engine(run_script, wide_model):
    source = """
import sys
import resift.engines.registry
from resift.engines.native.codegen import compiler
resift.engines.registry.has_amx = lambda: False
if sys.argv[2] == "cached":
    del compiler.build_module
reranker = resift.Reranker(sys.argv[1], device="cpu")
print(reranker.info.engine, reranker.info.precision, reranker.logits([("tea", "red kite")]).tolist())
print(sorted({"openvino", "torch", "transformers"} & sys.modules.keys()))
"""
    first, cached = (run_script(source, wide_model, start).splitlines() for start in ("first", "cached"))
    assert first[0].startswith("native int8")
    assert cached == [first[0], "[]"]
