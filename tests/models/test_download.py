"""Downloads, with the real client against a mock hub."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import transformers
from huggingface_hub import constants, hf_api
from mock_hub import COMMIT, NAME, serve_hub
from tiny import make_random_pairs

from resift import Reranker, ResiftError
from resift.models.hub import open_checkpoint

PAIRS = make_random_pairs((1, 8, 20))
PROMPT = {"prompts": {"ask": "north wind: "}, "default_prompt_name": "ask"}


@pytest.fixture(scope="module")
def server():
    with serve_hub() as hub:
        yield hub


@pytest.fixture
def mock_hub(server, tiny_model, tmp_path, monkeypatch):
    hub = server
    hub.reset_state(shutil.copytree(tiny_model, tmp_path / "repository"))
    hub.cache = tmp_path / "hub"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # It keeps the first endpoint that it sees.
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 10)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return hub


def compute_logits(model):
    return Reranker(model, precision="fp32").logits(PAIRS)


def fetch_snapshot(name=NAME, revision=None):
    return open_checkpoint(name, revision).directory


def cache_with_transformers(hub, keep_file_list):
    transformers.AutoTokenizer.from_pretrained(NAME)
    transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    assert not list(hub.cache.rglob("config_sentence_transformers.json"))
    if keep_file_list:
        huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")
    else:
        shutil.rmtree(hub.cache / "models--owner--model/trees", ignore_errors=True)


def update_json(file, **settings):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_huge_timeout_works_and_is_restored(mock_hub, monkeypatch, setting):
    monkeypatch.setattr(constants, setting, 1_500_000_000)
    weights = (fetch_snapshot() / "model.safetensors").read_bytes()
    assert weights == (mock_hub.directory / "model.safetensors").read_bytes()
    assert getattr(constants, setting) == 1_500_000_000


def test_a_download_sends_no_telemetry_and_is_not_repeated(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    assert fetch_snapshot().name == COMMIT
    assert mock_hub.requests
    assert all(NAME in path and "torch" not in agent for path, agent in mock_hub.requests)
    assert constants.HF_HUB_DISABLE_TELEMETRY is False
    mock_hub.requests.clear()
    fetch_snapshot()
    assert mock_hub.requests == []


def test_a_partly_cached_model_is_completed(mock_hub):
    for file in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file)
    np.testing.assert_array_equal(compute_logits(NAME), compute_logits(mock_hub.directory))


@pytest.mark.parametrize("keep_file_list", [True, False])
def test_a_cache_that_transformers_filled_keeps_the_prompt(mock_hub, tiny_model, monkeypatch, keep_file_list):
    update_json(mock_hub.directory / "config_sentence_transformers.json", **PROMPT)
    cache_with_transformers(mock_hub, keep_file_list)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ResiftError, match=r"incomplete.*HF_HUB_OFFLINE"):
            Reranker(NAME)
    expected = Reranker(tiny_model, precision="fp32").logits([(f"north wind: {q}", p) for q, p in PAIRS])
    np.testing.assert_allclose(compute_logits(NAME), expected, atol=1e-6)


@pytest.mark.parametrize("keep_file_list", [True, False])
def test_a_cache_that_cannot_lack_a_prompt_loads_offline(mock_hub, monkeypatch, keep_file_list):
    (mock_hub.directory / "results.json").write_text("{}")
    if not keep_file_list:
        update_json(mock_hub.directory / "config.json", transformers_version="4.4.2")
    cache_with_transformers(mock_hub, keep_file_list)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(compute_logits(NAME), compute_logits(mock_hub.directory))


@pytest.mark.parametrize("keep_file_list", [True, False])
def test_offline_without_the_weights_the_download_is_incomplete(mock_hub, monkeypatch, keep_file_list):
    (fetch_snapshot() / "model.safetensors").unlink()
    if not keep_file_list:
        shutil.rmtree(mock_hub.cache / "models--owner--model/trees")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ResiftError, match=r"is incomplete.*model\.safetensors.*HF_HUB_OFFLINE"):
        fetch_snapshot()


def test_a_repository_with_only_pickled_weights_is_rejected(mock_hub):
    (mock_hub.directory / "model.safetensors").rename(mock_hub.directory / "pytorch_model.bin")
    with pytest.raises(ResiftError, match="Pickled weights"):
        fetch_snapshot()
    assert not any(path.endswith(".bin") for path, _ in mock_hub.requests)


@pytest.mark.parametrize(
    ("failure", "path", "message"),
    [
        ((401, None), "", r"HTTP 401.*HF_TOKEN"),
        ((403, None), "", r"HTTP 403.*HF_TOKEN"),
        ((404, "RepoNotFound"), "", r"HTTP 404.*Check the name"),
        ((403, "GatedRepo"), "/resolve/", r"HTTP 403.*accept its terms.*HF_TOKEN"),
        ((403, None), "model.safetensors", r"incomplete.*HTTP 403.*HF_TOKEN"),
        ((501, None), "", r"HTTP 501.*Try again"),
    ],
)
def test_a_failed_download_gives_the_cause_and_the_remedy(mock_hub, failure, path, message):
    mock_hub.failure = failure
    mock_hub.failure_path = path
    with pytest.raises(ResiftError, match=message) as error_info:
        fetch_snapshot()
    assert "\n" not in str(error_info.value)
    mock_hub.failure = None
    assert (fetch_snapshot() / "model.safetensors").is_file()


def test_an_unknown_revision_is_named(mock_hub):
    with pytest.raises(ResiftError, match="no revision 'v9'"):
        fetch_snapshot(revision="v9")


def test_a_cache_that_cannot_be_written_is_named(mock_hub):
    mock_hub.cache.write_text("not a directory")
    with pytest.raises(ResiftError, match="HF_HOME"):
        fetch_snapshot()


@pytest.mark.parametrize(
    "name", ["me/m.git", "a--b/c", "a/b..c", "a/b/c", "me/m-", "", "a b", "x" * 300, "a\0b", "~nobody9/m"]
)
def test_an_invalid_name_is_rejected_without_a_request(mock_hub, name):
    with pytest.raises(ResiftError, match="neither a directory nor a hub name"):
        fetch_snapshot(name)
    assert mock_hub.requests == []


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("chat_template.jinja", {}, "chat template"),
        ("tokenizer_config.json", {"chat_template": "{{ messages }}"}, "chat template"),
        ("config.json", {"architectures": ["Qwen3ForCausalLM"]}, "generative model"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "no chat_template.jinja"),
        ("config.json", {"architectures": ["BertModel"]}, "no trained head"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("config.json", {"auto_map": {"AutoModel": "mine.Model"}}, "needs code"),
    ],
)
def test_an_unsupported_model_is_rejected_before_its_weights_are_downloaded(
    mock_hub, file, settings, message
):
    update_json(mock_hub.directory / file, **settings)
    with pytest.raises(ResiftError, match=message):
        Reranker(NAME)
    assert not any(path.endswith(".safetensors") for path, _ in mock_hub.requests)


def test_an_unusable_template_or_instruction_is_rejected_before_the_weights_are_downloaded(mock_hub):
    (mock_hub.directory / "chat_template.jinja").write_text("{{ 'query' }} {{ 'document' }}")
    with pytest.raises(ResiftError, match="'query' message 0 times"):
        Reranker(NAME)
    shutil.rmtree(mock_hub.cache)
    (mock_hub.directory / "chat_template.jinja").write_text(
        "{{ 'query' + messages[-2].content + 'document' + messages[-1].content }}"
    )
    with pytest.raises(ResiftError, match="no slot for an instruction"):
        Reranker(NAME, instruction="red kite")
    assert not any(path.endswith(".safetensors") for path, _ in mock_hub.requests)


def test_a_verified_snapshot_skips_the_client_until_a_file_is_deleted(mock_hub, monkeypatch):
    snapshot = fetch_snapshot()
    with monkeypatch.context() as patch:
        patch.setattr("resift.models.hub._fetch_settings", pytest.fail)
        assert fetch_snapshot() == fetch_snapshot(revision=COMMIT) == snapshot
    (snapshot / "tokenizer_config.json").unlink()
    assert (fetch_snapshot() / "tokenizer_config.json").is_file()
