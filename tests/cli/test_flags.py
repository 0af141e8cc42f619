import json

import pytest
from typer.testing import CliRunner

from resift import ResiftError
from resift.cli.app import app
from resift.cli.flags import parse_columns, parse_label_map


def test_mappings_are_parsed():
    assert parse_columns(["query=a=b", "label=", "negative=x", "negative=y"]) == {
        "query": "a=b",
        "label": "",
        "negative": ["x", "y"],
    }
    assert parse_label_map(["a=b=2", "Spam=-1"]) == {"a=b": 2, "Spam": -1}
    assert (parse_columns(None), parse_label_map([])) == (None, None)


@pytest.mark.parametrize(
    ("parse", "arguments", "message"),
    [
        (parse_columns, ["rating"], "'rating' must be ROLE=NAME"),
        (parse_columns, ["label=a", "label=b"], "both 'a' and 'b'"),
        (parse_label_map, ["Exact=high"], "'Exact=high' must be WORD=GRADE"),
        (parse_label_map, ["Exact=1", "Exact=2"], "both 1 and 2"),
    ],
)
def test_a_bad_mapping_is_refused(parse, arguments, message):
    with pytest.raises(ResiftError, match=message):
        parse(arguments)


def test_table_flags_reach_every_command(tmp_path, tiny_model, monkeypatch):
    pytest.importorskip("ir_measures")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(
        "typed,sku,blurb,slot,verdict\nthé,a,red kite,1,Bad\nthé,b,thé vert,2,Good\n", encoding="utf-16"
    )
    columns = ("query=typed", "passage_id=sku", "passage=blurb", "rank=slot", "label=verdict")
    flags = [f"--column={column}" for column in columns]
    flags += ["--label-map=Good=1", "--label-map=Bad=0", "--encoding=utf-16", "--json"]

    def invoke_command(*arguments):
        return json.loads(CliRunner().invoke(app, [*arguments, *flags], catch_exceptions=False).stdout)

    assert invoke_command("retrieve", "in.csv", "-o", "bm25.csv")["hits"] == 1
    record = invoke_command(
        "run", "in.csv", "-o", "out.csv", "-m", "RR", f"--model={tiny_model}", "--precision=fp32"
    )
    assert record["means"]["first stage"] == {"RR": 0.5}
    assert invoke_command("eval", "in.csv", "bm25.csv", "out.csv", "-m", "RR")["means"] == {
        "bm25.csv": {"RR": 1},
        "out.csv": record["means"]["re-ranked"],
    }
