import json

import pytest

from resift import Reranker


def test_rerank_gives_the_librarys_hits_with_the_files_ids(run_command, tiny_model, tmp_path):
    texts = {"a": "red kite", "b": "green tea, salt", "c": "wind"}
    file = tmp_path / "passages.csv"
    file.write_text("id,text\n" + "".join(f'{name},"{text}"\n' for name, text in texts.items()))
    process = run_command("rerank", "tea", file, "--model", tiny_model, "--json", "-k", 2)
    expected = Reranker(tiny_model).rerank("tea", list(texts.values()), top_k=2)
    actual = [(hit["id"], hit["logit"]) for hit in json.loads(process.stdout)]
    assert actual == [("abc"[hit.index], pytest.approx(hit.logit)) for hit in expected]


def test_a_passage_in_the_table_stays_text(cli, tiny_model):
    process = cli("rerank", "tea", "-", "--model", tiny_model, input="[bold]tea[/oops] \x1b[2J :smile:\n")
    assert (
        "[bold]tea[/oops]" in process.stdout and ":smile:" in process.stdout and "\x1b" not in process.stdout
    )


def test_truncation_is_reported(run_command, tiny_model, tmp_path):
    (tmp_path / "long.txt").write_text("wind " * 1000)
    process = run_command("rerank", "tea", "long.txt", "--model", tiny_model, "--max-length", 8)
    assert "did not read all" in process.stderr


def test_swapped_arguments_exit_2_with_one_message(run_command, tmp_path):
    process = run_command("rerank", tmp_path / "passages.txt", "what is tea")
    assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)
    assert "what is tea" in process.stderr


def test_info_shows_engine_precision_and_error(run_command, tiny_model):
    engine = Reranker(tiny_model, precision="int8").info.engine
    stdout = run_command("info", "--model", tiny_model, "--precision", "int8").stdout
    assert all(text in stdout for text in (f"{engine} on cpu", "int8", "from the fp32 logits"))


def test_rerank_takes_columns_and_an_encoding_and_reports_the_columns(run_command, tiny_model, tmp_path):
    file = tmp_path / "products.csv"
    file.write_text("sku,blurb,price\na,café,3\n", encoding="cp1252")
    options = ["--column", "passage=blurb", "--column", "passage_id=sku", "--encoding", "cp1252"]
    result = run_command("rerank", "tea", file, "--model", tiny_model, "--json", *options)
    assert [(hit["id"], hit["text"]) for hit in json.loads(result.stdout)] == [("a", "café")]
    assert result.stderr.count("passage_id=sku, passage=blurb; ignored: price") == 1
