"""`instruction` in Python, on the command line and over HTTP, and in what stores scores."""

import asyncio
import json
import pickle
import shutil
import sys
import threading

import numpy as np
import pytest
from random_cascade import save_random_cascade
from starlette.testclient import TestClient
from tiny import make_random_pairs, save_tiny_language_model
from tiny_prompts import TEMPLATE, compute_cross_encoder_logits, save_tiny_cross_encoder

import resift
from resift import Reranker, ResiftError
from resift.cascade.store import get_artifact
from resift.cli.app import main
from resift.cluster.assets import release_asset, store_asset
from resift.cluster.scorer import create_model_asset
from resift.evaluation.run_record import RunRecord
from resift.hashing import stable_hash
from resift.progress import log
from resift.serve.app import create_app
from resift.serve.options import ServerOptions

INSTRUCTION = "the north wind"
QUERY = "green tea?"
PASSAGES = [passage for _, passage in make_random_pairs((0, 3, 8, 20))]
PAIRS = [(QUERY, passage) for passage in PASSAGES]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_tiny_cross_encoder(tmp_path_factory.mktemp("prompted"))


@pytest.fixture(scope="module")
def reranker(directory):
    return Reranker(directory, precision="fp32")


@pytest.fixture(scope="module")
def expected(directory):
    """sentence-transformers' logits, by instruction."""
    logits = {text: compute_cross_encoder_logits(directory, PAIRS, text) for text in (None, INSTRUCTION)}
    assert abs(logits[None] - logits[INSTRUCTION]).min() > 0.005
    return {text: pytest.approx(values, abs=1e-4) for text, values in logits.items()}


def get_logits(hits):
    return [hit.logit for hit in sorted(hits, key=lambda hit: hit.index)]


def test_a_call_has_its_own_instruction(reranker, expected):
    for instruction in (INSTRUCTION, None):
        assert reranker.logits(PAIRS, instruction=instruction) == expected[instruction]
        assert get_logits(reranker.rerank(QUERY, PASSAGES, instruction=instruction)) == expected[instruction]
        [hits] = reranker.rerank_many([(QUERY, PASSAGES)], instruction=instruction)
        assert get_logits(hits) == expected[instruction]
    assert reranker.logits(PAIRS, instruction=" ") == expected[None]


def test_the_instruction_of_a_reranker_is_its_default(directory, expected):
    reranker = pickle.loads(pickle.dumps(Reranker(directory, precision="fp32", instruction=INSTRUCTION)))
    assert reranker.logits(PAIRS) == expected[INSTRUCTION]
    assert reranker.logits(PAIRS, instruction="the tea") == expected[None]
    assert INSTRUCTION in str(reranker.info)


def test_an_invalid_instruction_is_rejected(reranker, tiny_model):
    with pytest.raises(ResiftError, match="no slot for an instruction"):
        Reranker(tiny_model, instruction=INSTRUCTION)
    with pytest.raises(ResiftError, match="no slot for an instruction"):
        Reranker(tiny_model, precision="fp32").rerank(QUERY, PASSAGES, instruction=INSTRUCTION)
    with pytest.raises(ResiftError, match="instruction=3 must be a string"):
        reranker.logits(PAIRS, instruction=3)
    with pytest.raises(ResiftError, match=r"instruction=.*no room.*max_length=512"):
        reranker.logits(PAIRS, instruction="tea " * 600)


def test_arerank_leaves_the_event_loop_running(reranker, expected):
    is_released = threading.Event()

    def get_text(passage):
        assert is_released.wait(60)
        return passage

    async def rerank_passages():
        asyncio.get_running_loop().call_soon(is_released.set)
        return await reranker.arerank(QUERY, PASSAGES, key=get_text, instruction=INSTRUCTION)

    assert get_logits(asyncio.run(rerank_passages())) == expected[INSTRUCTION]


def test_the_instruction_flag(directory, expected, tmp_path, monkeypatch, capsys):
    file = tmp_path / "passages.jsonl"
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in PASSAGES))
    flags = ["--model", str(directory), "--precision", "fp32", "--instruction", INSTRUCTION, "--json"]
    monkeypatch.setattr(sys, "argv", ["resift", "rerank", QUERY, str(file), *flags])
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "setLevel", lambda _: None)
    with pytest.raises(SystemExit, match="0"):
        main()
    hits = sorted(json.loads(capsys.readouterr().out), key=lambda hit: hit["index"])
    assert [hit["logit"] for hit in hits] == expected[INSTRUCTION]


def test_a_request_has_its_own_instruction(reranker, expected):
    with TestClient(create_app(reranker, ServerOptions(allow_no_key=True))) as client:

        def post_request(**fields):
            body = {"query": QUERY, "documents": PASSAGES, "return_details": True, **fields}
            return client.post("/v1/rerank", json=body)

        for fields, instruction in [
            ({"instruction": INSTRUCTION}, INSTRUCTION),
            ({"instruct": INSTRUCTION}, INSTRUCTION),
            ({"chat_template_kwargs": {"instruction": INSTRUCTION}}, INSTRUCTION),
            ({"instruction": "", "chat_template_kwargs": None}, None),
        ]:
            results = sorted(post_request(**fields).json()["results"], key=lambda result: result["index"])
            assert [result["logit"] for result in results] == expected[instruction]
        for fields in (
            {"instruction": "tea " * 600},
            {"instruction": 3},
            {"chat_template_kwargs": {"instruction_text": "a"}},
            {"instruction": "a", "instruct": "b"},
        ):
            response = post_request(**fields)
            assert response.status_code == 422
            assert "instruction" in response.json()["message"]


def test_a_server_without_a_slot_rejects_an_instruction(tiny_model):
    app = create_app(Reranker(tiny_model, precision="fp32"), ServerOptions(allow_no_key=True))
    with TestClient(app) as client:
        response = client.post("/rerank", json={"query": QUERY, "texts": PASSAGES, "instruction": "a"})
    assert response.status_code == 422
    assert "no slot for an instruction" in response.json()["error"]


def test_a_run_does_not_reuse_the_scores_of_another_instruction(directory, reranker, toy, tmp_path):
    output = tmp_path / "run.trec"
    runs = []
    system_keys = set()
    for model in (reranker, Reranker(directory, precision="fp32", instruction=INSTRUCTION)):
        resift.run(toy, output=output, model=model, depth=3)
        runs.append(output.read_text())
        [record_file] = tmp_path.glob("*.json")
        record = json.loads(record_file.read_text())
        assert record["settings"]["model"].get("instruction") == model.info.instruction
        system_keys.add(RunRecord.from_dict(record).system_key)
    assert runs[0] != runs[1]
    assert len(system_keys) == 2


def test_a_cascade_belongs_to_one_instruction(reranker, tiny_model):
    save_random_cascade(reranker)
    assert reranker.cascade.rules
    with pytest.raises(ResiftError, match=f"not fitted.*--instruction={INSTRUCTION}"):
        reranker.rerank(QUERY, PASSAGES, 1, cascade=True, instruction=INSTRUCTION)
    info = Reranker(tiny_model, precision="fp32").info
    assert get_artifact(info).key == stable_hash(1, info.fingerprint, None, 512, "max")


def test_unpickling_detects_a_changed_chat_template(directory, tmp_path):
    copied = shutil.copytree(directory, tmp_path / "model")
    pickled = pickle.dumps(Reranker(copied, precision="fp32"))
    (copied / "chat_template.jinja").write_text(TEMPLATE.replace("Relevant?", "Useful?"))
    with pytest.raises(ResiftError, match="has changed since"):
        pickle.loads(pickled)


def test_a_worker_finds_the_builtin_prompt_of_a_model(tmp_path):
    directory = save_tiny_language_model(tmp_path / "Qwen3-Reranker-0.6B", "qwen3")
    asset = create_model_asset(str(directory))
    store_asset(asset.key, asset.files)
    try:
        remote = Reranker(pickle.loads(pickle.dumps(asset)).load(), precision="fp32")
        assert remote.info.prompt == "qwen3-reranker"
        np.testing.assert_array_equal(
            remote.logits(PAIRS), Reranker(directory, precision="fp32").logits(PAIRS)
        )
    finally:
        release_asset(asset.key)
