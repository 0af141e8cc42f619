"""Which prompt a checkpoint gets, and its scores against sentence-transformers and transformers."""

import json
import shutil
from typing import get_args

import numpy as np
import pytest
import torch
import transformers
from tiny import SIZES, make_decoder_tokenizer, make_random_pairs, save_tiny_language_model, save_tiny_model
from tiny_prompts import DOCUMENT, QUERY, TEMPLATE, compute_cross_encoder_logits, save_cross_encoder

from resift import Reranker, ResiftError
from resift.models import chat_template
from resift.models.builtin_prompts import BUILTIN_PROMPTS
from resift.models.checkpoint import CheckpointConfig
from resift.models.loading import load_model
from resift.models.options import ModelOptions, PromptName
from resift.models.prompts import find_prompt

PAIRS = [*make_random_pairs((0, 1, 8, 45)), (" tea?", "Red kite.\n")]
CHAT_TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return save_tiny_language_model(tmp_path_factory.mktemp("base"), "qwen3")


def assert_logits(directory, expected, **options):
    logits = Reranker(directory, precision="fp32", **options).logits(PAIRS)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def load_template(directory, template):
    (directory / "config.json").write_text('{"model_type": "llama"}')
    (directory / "sentence_bert_config.json").write_text('{"modality_config": {"message": {}}}')
    (directory / "chat_template.jinja").write_text(template)
    return find_prompt(CheckpointConfig(directory, "model"))


def test_a_named_template_with_keywords_and_a_default_prompt(language_model, tmp_path):
    templates = {
        "default": "unused",
        "reranker": CHAT_TEMPLATE.replace("content", "content[0].text")
        + "{% if add_generation_prompt %}<|im_start|>{{ speaker }}{% endif %}",
    }
    keywords = {"chat_template": "reranker", "add_generation_prompt": True, "speaker": "judge"}
    directory = save_cross_encoder(
        language_model,
        tmp_path,
        templates,
        processing_kwargs={"chat_template": keywords},
        prompts={"ask": "the tea<|im_end|>"},
        default_prompt_name="ask",
    )
    assert_logits(directory, compute_cross_encoder_logits(directory, PAIRS))
    assert "additional_chat_templates/reranker.jinja" in map(
        str, CheckpointConfig(directory, "").list_files()
    )


def test_truncation_matches_sentence_transformers(language_model, tmp_path):
    directory = save_cross_encoder(language_model, tmp_path)
    expected = compute_cross_encoder_logits(directory, PAIRS, max_length=80)
    assert (
        Reranker(directory, precision="fp32", max_length=80, long="truncate")
        .rerank(PAIRS[3][0], [PAIRS[3][1]])[0]
        .truncated
    )
    assert_logits(directory, expected, max_length=80, long="truncate")


def test_a_classifier_whose_template_ends_in_its_padding_token(tmp_path):
    tokenizer = make_decoder_tokenizer()
    tokenizer.chat_template = TEMPLATE + "{{ pad_token }}"
    directory = save_tiny_model(tmp_path, "qwen3", tokenizer=tokenizer)
    assert_logits(directory, compute_cross_encoder_logits(directory, PAIRS))


def test_another_decoder_runs_through_transformers(tmp_path):
    """Gemma 2 scales its embeddings and caps its logits."""
    tokenizer = make_decoder_tokenizer()
    config = transformers.Gemma2Config(
        **SIZES,
        vocab_size=len(tokenizer),
        num_key_value_heads=1,
        head_dim=16,
        final_logit_softcapping=2.0,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.Gemma2ForCausalLM(config).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    directory = save_cross_encoder(tmp_path / "base", tmp_path / "model")
    expected = compute_cross_encoder_logits(directory, PAIRS)
    assert expected.std() > 0.05
    assert_logits(directory, expected)


@pytest.mark.parametrize(
    ("name", "family", "prompt", "tokens"),
    [
        ("Qwen3-Reranker-0.6B", "qwen3", "qwen3-reranker", ["yes", "no"]),
        ("mxbai-rerank-base-v2", "qwen2", "mxbai-rerank-v2", ["1", "0"]),
        ("bge-reranker-v2-gemma", "gemma", "bge-reranker-v2-gemma", ["Yes"]),
    ],
)
def test_a_builtin_prompt_is_selected_by_name_and_scored_by_its_tokens(
    tmp_path, name, family, prompt, tokens
):
    tokenizer = make_decoder_tokenizer()
    tokenizer.add_tokens(["Yes"])
    tokenizer.chat_template = CHAT_TEMPLATE
    config = transformers.AutoConfig.for_model(
        family, **SIZES, vocab_size=len(tokenizer), num_key_value_heads=1, head_dim=16, initializer_range=0.3
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(directory := tmp_path / name)
    tokenizer.save_pretrained(directory)
    reranker = Reranker(directory, precision="fp32", max_length=1024)
    assert reranker.info.prompt == prompt
    expected = []
    for pair in PAIRS:  # tests/inputs/test_prompt_windows.py checks the token ids.
        input_ids = torch.from_numpy(reranker.scorer.model.tokenizer([pair]).sequences.input_ids)
        logits = reference(input_ids[None]).logits[0, -1, tokenizer.convert_tokens_to_ids(tokens)].detach()
        expected.append(logits[0] - logits[1:].sum())
    np.testing.assert_allclose(reranker.logits(PAIRS), expected, atol=1e-4)

    directory = directory.rename(tmp_path / "renamed")
    with pytest.raises(ResiftError, match=r"prompt and answer tokens are unknown.*--prompt"):
        Reranker(directory)
    assert load_model(ModelOptions(str(directory), prompt=prompt)).prompt.name == prompt


def test_a_classifier_converted_from_qwen3_reranker_scores_the_same(language_model, tmp_path):
    tokenizer = make_decoder_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    rows = transformers.AutoModelForCausalLM.from_pretrained(language_model).lm_head.weight.data
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(language_model, num_labels=1)
    true_row, false_row = rows[tokenizer.convert_tokens_to_ids(["yes", "no"])]
    classifier.score.weight.data[0] = true_row - false_row
    classifier.save_pretrained(directory := tmp_path / "Qwen3-Reranker-0.6B-seq-cls")
    tokenizer.save_pretrained(directory)
    assert_logits(
        directory, Reranker(language_model, precision="fp32", prompt="qwen3-reranker").logits(PAIRS)
    )


def test_a_builtin_prompt_needs_its_model_type_and_its_tokens(language_model, tmp_path):
    assert set(get_args(PromptName)) == set(BUILTIN_PROMPTS)
    with pytest.raises(ResiftError, match="unknown"):
        Reranker(shutil.copytree(language_model, tmp_path / "mxbai-rerank-base-v2"))
    with pytest.raises(ResiftError, match=r"token 'Yes'.*lacks"):
        Reranker(language_model, prompt="bge-reranker-v2-gemma")
    with pytest.raises(ResiftError, match="prompt='qwen' is unknown"):
        Reranker(language_model, prompt="qwen")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("QUERY", "'document' message 0 times"),
        ("QUERY DOCUMENT QUERY", "'query' message 2 times"),
        ("QUERY {{ messages[1].content | lower }}", "changes or branches"),
        ("QUERY {{ messages[1].content[:5000] }}", "changes or branches"),
        ("QUERY {{ messages[1].content | replace('kite', '') }}", "changes or branches"),
        ("QUERY DOCUMENT{% if messages[0].content | length == 77 %}!{% endif %}", "changes or branches"),
        ("QUERY DOCUMENT {{ strftime_now('%Y') }}", "uses the date"),
        ("QUERY DOCUMENT {% if %}", "TemplateSyntaxError"),
        ("QUERY DOCUMENT {{ messages.__class__.__mro__ }}", "SecurityError"),
        ("QUERY DOCUMENT {{ 'a' * 10**9 }}", "memory limit"),
    ],
)
def test_a_template_that_is_not_fixed_text_around_the_pair_is_rejected(tmp_path, template, message):
    template = template.replace("QUERY", f"{{{{ {QUERY} }}}}").replace("DOCUMENT", f"{{{{ {DOCUMENT} }}}}")
    with pytest.raises(ResiftError, match=f"chat template of model .*{message}"):
        load_template(tmp_path, template)


def test_a_template_that_does_not_finish_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_CPU_SECONDS", 1)
    with pytest.raises(ResiftError, match="1 s of CPU time"):
        load_template(tmp_path, "{% for i in range(99999) %}" * 3 + "{% endfor %}" * 3)


def test_a_template_without_the_system_message_has_no_instruction_slot(tmp_path):
    prompt = load_template(tmp_path, f"{{{{ {QUERY} }}}}\n{{{{ {DOCUMENT} }}}}")
    assert prompt.instruction_layout is None


def test_the_name_of_a_prompt_changes_with_its_template(tmp_path):
    """The fingerprint does not cover chat_template.jinja, so stored keys have this name."""
    assert load_template(tmp_path, TEMPLATE).name != load_template(tmp_path, TEMPLATE + "!").name
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert find_prompt(CheckpointConfig(tmp_path, "other")) == load_template(tmp_path, TEMPLATE)
