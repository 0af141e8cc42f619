import json


def test_text_is_escaped_and_json_is_exact(run_command, tiny_model, tmp_path):
    text = "red \x1b]0;title\x07 [bold]kite\x9b2J\r\n- a\xa0b\n\t- c"
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a\x1b[31m.md").write_text(f"# T\x1b[0m\n{text}")
    (tmp_path / "notes/b\x1b[31m.txt").write_bytes(b"\xff")
    arguments = ("search", "notes", "kite", "--model", tiny_model, "--precision", "fp32")
    process = run_command(*arguments)
    result = json.loads(run_command(*arguments, "--json").stdout)
    [hit] = result["hits"]
    assert (hit["text"], list(result["unreadable_files"])) == (text, ["notes/b\x1b[31m.txt"])
    assert process.stdout.splitlines() == [
        rf"1. notes/a\x1b[31m.md:2  (score {hit['score']:.4f})",
        r"   T\x1b[0m",
        r"   red \x1b]0;title\x07 [bold]kite\x9b2J",
        "   - a b",
        "       - c",
    ]
    assert process.returncode == 0 and r"b\x1b[31m.txt" in process.stderr


def test_a_table_with_word_labels_is_searched_with_label_map(run_command, tiny_model, tmp_path):
    (tmp_path / "pairs.csv").write_text("query,passage,label\nbird,red kite,Exact\nbird,tea,Irrelevant\n")
    flags = ["--label-map", "Exact=2", "--label-map", "Irrelevant=0", "--model", tiny_model, "--json"]
    result = run_command("search", "pairs.csv", "kite", *flags)
    assert [hit["text"] for hit in json.loads(result.stdout)["hits"]] == ["red kite"]
