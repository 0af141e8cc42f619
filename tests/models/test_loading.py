"""Loading of checkpoints that transformers and sentence-transformers saved."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import load_file, save_file
from scipy.special import expit, softmax
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from tiny import compute_reference_outputs, make_random_pairs, make_tokenizer, save_tiny_model

from resift import Reranker, ResiftError
from resift.models.checkpoint import CheckpointConfig
from resift.models.labels import find_relevant_label

PAIRS = [*make_random_pairs(), ("Red KITE", "Grëen Tea")]


@pytest.fixture
def directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def update_json(file, *, drop=(), **settings):
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in drop}
    file.write_text(json.dumps(kept | settings))


def assert_logits(directory, expected, **options):
    np.testing.assert_allclose(
        Reranker(directory, precision="fp32", **options).logits(PAIRS), expected, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_half_precision_weights(directory, dtype):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory).to(dtype)
    model.save_pretrained(directory / "new", max_shard_size="20KB")
    make_tokenizer("bert").save_pretrained(directory / "new")
    assert len(list(directory.glob("new/*.safetensors"))) > 1
    assert_logits(directory / "new", compute_reference_outputs(directory / "new", PAIRS)[:, 0])


def test_legacy_names_for_norm_weights(tiny_model, directory):
    weights = load_file(directory / "model.safetensors")
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v
        for k, v in weights.items()
    }
    save_file(old, directory / "model.safetensors")
    assert_logits(directory, compute_reference_outputs(tiny_model, PAIRS)[:, 0])


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("only_vocabulary", [True, False])
def test_vocabulary_file_and_letter_case(directory, lower, only_vocabulary):
    if only_vocabulary:
        vocabulary = make_tokenizer("bert").get_vocab()
        (directory / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
        (directory / "tokenizer.json").unlink()
    update_json(directory / "tokenizer_config.json", do_lower_case=lower)
    assert_logits(directory, compute_reference_outputs(directory, PAIRS)[:, 0])


def test_byte_pair_files_without_tokenizer_json(tmp_path):
    directory = save_tiny_model(tmp_path, "roberta")
    expected = compute_reference_outputs(directory, PAIRS)[:, 0]
    make_tokenizer("roberta").backend_tokenizer.model.save(str(directory))
    (directory / "tokenizer.json").unlink()
    assert_logits(directory, expected, long="truncate")


def test_a_tokenizers_own_padding_and_truncation_are_ignored(tiny_model, directory):
    tokenizer = make_tokenizer("bert").backend_tokenizer
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(directory / "tokenizer.json"))
    assert_logits(directory, compute_reference_outputs(tiny_model, PAIRS)[:, 0])


@pytest.mark.parametrize(
    ("family", "saved", "expected_default", "limit"),
    [
        ("bert", 1e30, 512, 512),
        ("bert", 100, 100, 512),
        ("roberta", 1e30, 512, 512),
        ("modernbert", 8192, 512, 8192),
    ],
)
def test_length_limits(tmp_path, family, saved, expected_default, limit):
    directory = save_tiny_model(tmp_path, family)
    update_json(directory / "tokenizer_config.json", model_max_length=int(saved))
    reranker = Reranker(directory, precision="fp32", long="truncate")
    assert reranker.info.max_length == expected_default
    pairs = make_random_pairs([700])
    np.testing.assert_allclose(
        reranker.logits(pairs), compute_reference_outputs(directory, pairs, expected_default)[:, 0], atol=1e-4
    )
    with pytest.raises(ResiftError, match=f"which is {limit} tokens"):
        Reranker(directory, max_length=limit + 1)


def test_modernbert_as_transformers_4_saved_it(tmp_path):
    directory = save_tiny_model(tmp_path, "modernbert")
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    update_json(directory / "config.json", drop=("layer_types", "rope_parameters"), **old)
    assert_logits(directory, compute_reference_outputs(directory, PAIRS)[:, 0])


def test_a_variant_with_no_ops_implementation_runs_on_transformers(tmp_path):
    directory = save_tiny_model(tmp_path, "bert", hidden_act="mish")
    assert Reranker(directory, precision="fp32").info.engine == "transformers"
    assert_logits(directory, compute_reference_outputs(directory, PAIRS)[:, 0])


def test_two_labels_give_their_logit_difference(tmp_path):
    outputs = compute_reference_outputs(save_tiny_model(tmp_path, "bert", num_labels=2), PAIRS)
    assert_logits(tmp_path, outputs[:, 1] - outputs[:, 0])


@pytest.fixture(scope="module")
def two_labels(tmp_path_factory):
    """A model's directory, and logit[1] - logit[0] from transformers."""
    directory = save_tiny_model(
        tmp_path_factory.mktemp("two-labels"), "bert", num_labels=2, num_hidden_layers=1
    )
    outputs = compute_reference_outputs(directory, PAIRS)
    return directory, outputs[:, 1] - outputs[:, 0]


@pytest.mark.parametrize(
    ("names", "index"),
    [
        (["LABEL_0", "LABEL_1"], 1),
        (["LABEL_1", "LABEL_0"], 0),
        (["relevant", "irrelevant"], 0),
        (["Not Relevant", "Relevant"], 1),
        (["junk", "relevant"], 1),
        (["useful", "non-relevant"], 0),
        (["TRUE", "FALSE"], 0),
        (["1", "-1"], 0),
        (["entailment", "not_entailment"], 0),
        (["ham", "spam"], None),
        (["yes", "true"], None),
    ],
)
def test_the_relevant_one_of_two_labels_is_found_by_name(tmp_path, names, index):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    config = CheckpointConfig(tmp_path, "model")
    assert find_relevant_label(config, 2, names[0]) == 0
    if index is None:
        with pytest.raises(ResiftError, match=f"{', '.join(names)}.*label="):
            find_relevant_label(config, 2, None)
    else:
        assert find_relevant_label(config, 2, None) == index


def test_a_relevant_first_label_is_not_reversed(two_labels, tmp_path):
    directory = shutil.copytree(two_labels[0], tmp_path / "model")
    assert Reranker(directory, precision="fp32").info.label is None
    update_json(directory / "config.json", id2label={0: "relevant", 1: "irrelevant"})
    reranker = Reranker(directory, precision="fp32")
    np.testing.assert_allclose(reranker.logits(PAIRS), -two_labels[1], atol=1e-4)
    assert reranker.info.label == "relevant"


@pytest.mark.parametrize(
    ("dtype", "scale_name"),
    [
        (torch.int8, "weight_scale"),
        (torch.int8, None),
        (torch.float8_e4m3fn, None),
        (torch.float32, "weight_scale_inv"),
    ],
)
def test_quantized_weights_are_rejected(directory, dtype, scale_name):
    weights = safetensors.torch.load((directory / "model.safetensors").read_bytes())
    layer = "bert.encoder.layer.0.output.dense"
    weights[f"{layer}.weight"] = weights[f"{layer}.weight"].to(dtype)
    if scale_name:
        weights[f"{layer}.{scale_name}"] = torch.ones(1)
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    with pytest.raises(ResiftError, match=f"quantized weights.*{layer}"):
        Reranker(directory)


def test_an_integer_buffer_is_not_a_quantized_weight(tiny_model, directory):
    buffer = {"bert.embeddings.position_ids": np.arange(512)[None]}
    save_file(load_file(directory / "model.safetensors") | buffer, directory / "model.safetensors")
    assert_logits(directory, compute_reference_outputs(tiny_model, PAIRS)[:, 0])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_decoder_classifier_runs_unless_it_has_a_chat_template(tmp_path, family):
    directory = save_tiny_model(tmp_path, family)
    expected = compute_reference_outputs(directory, PAIRS)[:, 0]
    assert_logits(directory, expected)
    half_logits = Reranker(directory, precision="bf16", engine="transformers", max_length=16).logits(
        PAIRS[:1]
    )
    np.testing.assert_allclose(half_logits, expected[:1], atol=0.2)
    (directory / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ResiftError, match=r"chat template.*chat_template\.jinja"):
        Reranker(directory)
    # resift trains on plain pairs, and keeps the starting model's tokenizer files.
    update_json(directory / "config.json", resift={"version": 1})
    assert_logits(directory, expected)


@pytest.mark.parametrize("pad_token_id", [0, None])
def test_a_decoder_without_special_tokens_scores_empty_texts(tmp_path, pad_token_id):
    directory = save_tiny_model(tmp_path, "qwen3")
    update_json(directory / "tokenizer.json", post_processor=None)
    update_json(directory / "tokenizer_config.json", tokenizer_class="TokenizersBackend")
    update_json(directory / "config.json", pad_token_id=pad_token_id)
    reranker = Reranker(directory, device="cpu")
    logits = reranker.logits([("", ""), *PAIRS])
    np.testing.assert_allclose(logits[1:], compute_reference_outputs(directory, PAIRS)[:, 0], atol=1e-4)
    np.testing.assert_allclose(reranker.logits([("", "")]), logits[:1], atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "PreTrainedTokenizerFast"},
        {"tokenizer_class": "TokenizersBackend", "do_lower_case": False},
        {"tokenizer_class": "DistilBertTokenizer"},
        {"tokenizer_class": "TokenizersBackend", "model_input_names": ["input_ids", "token_type_ids"]},
    ],
)
def test_token_types_follow_transformers(directory, settings):
    update_json(directory / "tokenizer_config.json", **settings)
    expected = compute_reference_outputs(directory, PAIRS)[:, 0]
    for engine in ("native", "torch", "transformers"):
        assert_logits(directory, expected, engine=engine)


def test_do_lower_case_and_max_length_of_sentence_transformers_are_honored(tmp_path):
    backbone = save_tiny_model(tmp_path / "backbone", "roberta")
    module = Transformer(
        str(backbone),
        transformer_task="sequence-classification",
        do_lower_case=True,
        processing_kwargs={"text": {"max_length": 48}},
    )
    CrossEncoder(modules=[module]).save_pretrained(str(tmp_path / "cross_encoder"), create_model_card=False)
    # As an older release saves it: with the setting, but without a normalizer in tokenizer.json.
    shutil.copy(backbone / "tokenizer.json", tmp_path / "cross_encoder")
    update_json(tmp_path / "cross_encoder/sentence_bert_config.json", do_lower_case=True)
    expected = CrossEncoder(str(tmp_path / "cross_encoder")).predict(PAIRS, activation_fn=torch.nn.Identity())
    assert_logits(tmp_path / "cross_encoder", expected, long="truncate")


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        {"processing_kwargs": {"common": {"return_token_type_ids": False}}},
        {"tokenizer_args": {"do_lower_case": False}},
        {"config_kwargs": {"num_hidden_layers": 1}},
    ],
)
def test_other_keywords_of_sentence_transformers_are_rejected(directory, settings):
    (directory / "sentence_bert_config.json").write_text(json.dumps(settings))
    with pytest.raises(ResiftError, match=next(iter(settings))):
        Reranker(directory)


def test_a_prompt_that_pooling_excludes_is_rejected(tmp_path):
    backbone = save_tiny_model(tmp_path / "backbone", "bert", transformers.AutoModel)
    modules = [Transformer(str(backbone)), Pooling(32, include_prompt=False)]
    modules.append(Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores"))
    encoder = CrossEncoder(modules=modules, activation_fn=torch.nn.Identity())
    encoder.save_pretrained(str(directory := tmp_path / "cross_encoder"), create_model_card=False)
    assert_logits(directory, encoder.predict(PAIRS))
    update_json(
        directory / "config_sentence_transformers.json", prompts={"a": "wind: "}, default_prompt_name="a"
    )
    with pytest.raises(ResiftError, match="include_prompt=False"):
        Reranker(directory)


def test_list_files_has_what_a_copy_needs_and_nothing_else(directory):
    expected = sorted(path.relative_to(directory) for path in directory.iterdir())
    (directory / "resift").mkdir()
    for name in ("training.json", "log.jsonl", "old.safetensors", "resift/notes.json"):
        (directory / name).write_text("{}")
    config = CheckpointConfig(directory, "model")
    assert config.list_files() == expected
    assert config.list_files(weights=False) == [path for path in expected if path.suffix != ".safetensors"]
    (directory / "modules.json").write_text(json.dumps([{"path": "../other", "type": "Pooling"}]))
    with pytest.raises(ResiftError, match="outside its directory"):
        CheckpointConfig(directory, "model").list_files()


@pytest.mark.parametrize(("version", "message"), [(2, "Upgrade resift"), ("1", "expected an integer")])
def test_an_unknown_format_version_is_rejected(directory, version, message):
    update_json(directory / "config.json", resift={"version": version})
    with pytest.raises(ResiftError, match=message):
        Reranker(directory)


def test_three_labels_need_the_relevant_one_named(tmp_path):
    directory = save_tiny_model(tmp_path, "bert", num_labels=3, id2label={0: "no", 1: "yes", 2: "maybe"})
    with pytest.raises(ResiftError, match="no, yes, maybe"):
        Reranker(directory)
    logits = Reranker(directory, precision="fp32", label="yes").logits(PAIRS)
    np.testing.assert_allclose(
        expit(logits), softmax(compute_reference_outputs(directory, PAIRS), axis=1)[:, 1], atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "pooling"), [("modernbert", "cls"), ("modernbert", "mean"), ("bert", "mean")]
)
def test_a_head_saved_as_modules(tmp_path, family, pooling):
    backbone = save_tiny_model(tmp_path / "backbone", family, transformers.AutoModel)
    norm = LayerNorm(32)
    torch.nn.init.normal_(norm.norm.bias)
    modules = [
        Transformer(str(backbone)),
        Pooling(32, pooling),
        Dense(32, 32, bias=False, activation_function=torch.nn.GELU()),
        norm,
        Dense(32, 1, activation_function=torch.nn.Identity(), module_output_name="scores"),
    ]
    prompts = {"prompts": {"ask": "north wind: "}, "default_prompt_name": "ask"} if family == "bert" else {}
    encoder = CrossEncoder(modules=modules, activation_fn=torch.nn.Identity(), **prompts)
    encoder.save_pretrained(str(tmp_path / "cross_encoder"), create_model_card=False)
    expected = encoder.predict(PAIRS)
    for engine in ("native", "openvino", "torch"):
        assert_logits(tmp_path / "cross_encoder", expected, engine=engine)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize(
    "auto_class", ["AutoModel", "AutoModelForMaskedLM", "AutoModelForTokenClassification"]
)
def test_a_model_without_a_head_for_pairs_is_rejected(tmp_path, family, auto_class):
    directory = save_tiny_model(tmp_path, family, getattr(transformers, auto_class))
    with pytest.raises(ResiftError, match="no trained head"):
        Reranker(directory)
    update_json(directory / "config.json", drop=["architectures"])
    with pytest.raises(ResiftError, match="no trained head"):
        Reranker(directory)


def test_an_embedding_model_is_rejected(tmp_path):
    backbone = save_tiny_model(tmp_path / "backbone", "bert", transformers.AutoModel)
    modules = [Transformer(str(backbone)), Pooling(32), Dense(32, 2)]
    SentenceTransformer(modules=modules).save_pretrained(
        str(tmp_path / "cross_encoder"), create_model_card=False
    )
    with pytest.raises(ResiftError, match="no trained head"):
        Reranker(tmp_path / "cross_encoder")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("model.safetensors", None, "Pickled weights"),
        ("model.safetensors", "version 1", "damaged"),
        ("tokenizer.json", None, "no tokenizer"),
        ("tokenizer.json", "{", "damaged"),
    ],
)
def test_a_corrupt_directory_names_the_cause(directory, file, content, message):
    (directory / file).unlink()
    if content:
        (directory / file).write_text(content)
    with pytest.raises(ResiftError, match=message):
        Reranker(directory)


def test_another_models_larger_tokenizer_is_rejected(directory):
    make_tokenizer("roberta").save_pretrained(directory)
    with pytest.raises(ResiftError, match="own tokenizer"):
        Reranker(directory)


def test_a_checkpoint_that_would_run_differently_is_rejected(directory):
    template = directory / "sentence_bert_config.json"
    template.write_text(json.dumps({"modality_config": {"text": {}, "message": {}}}))
    with pytest.raises(ResiftError, match="chat template"):
        Reranker(directory)
    template.unlink()
    distances = {"bert.encoder.layer.0.attention.self.distance_embedding.weight": np.ones((3, 3), np.float32)}
    save_file(load_file(directory / "model.safetensors") | distances, directory / "model.safetensors")
    update_json(directory / "config.json", position_embedding_type="relative_key")
    with pytest.raises(ResiftError, match="distance_embedding"):
        Reranker(directory)


def test_an_unsupported_head_module_is_rejected(tmp_path):
    backbone = save_tiny_model(tmp_path / "backbone", "bert", transformers.AutoModel)
    modules = [
        Transformer(str(backbone)),
        Pooling(32),
        Normalize(),
        Dense(32, 1, module_output_name="scores"),
    ]
    CrossEncoder(modules=modules).save_pretrained(str(tmp_path / "cross_encoder"), create_model_card=False)
    with pytest.raises(ResiftError, match="2_Normalize"):
        Reranker(tmp_path / "cross_encoder")


@pytest.mark.parametrize("engine", ["native", "openvino", "torch"])
def test_a_loaded_model_no_longer_needs_its_directory(tiny_model, directory, engine):
    reranker = Reranker(directory, precision="fp32", engine=engine)
    shutil.rmtree(directory)
    np.testing.assert_allclose(
        reranker.logits(PAIRS), compute_reference_outputs(tiny_model, PAIRS)[:, 0], atol=1e-4
    )


def test_code_in_a_checkpoint_is_never_run(directory):
    (directory / "custom.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    update_json(
        directory / "config.json",
        model_type="custom",
        auto_map={"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
    )
    with pytest.raises(ResiftError, match="needs code"):
        Reranker(directory)
    assert not (directory / "ran").exists()


@pytest.mark.parametrize(
    "options", [{"precision": "int4"}, {"long": "sum"}, {"device": "gpu"}, {"threads": 0}, {"max_length": 4}]
)
def test_a_bad_option_is_named(tiny_model, options):
    with pytest.raises(ResiftError, match=next(iter(options))):
        Reranker(tiny_model, **options)
