import json

import pytest
from typer.testing import CliRunner

from resift import ResiftError, convert, load
from resift.cli.app import app

TABLE = "query,passage,label,split\nkite,red kite,2,train\nkite,tit,0,train\ntit,tit,1,test\nowl,tit,,dev\n"


def get_contents(collection):
    names = ("queries", "qrels", "candidates", "relevance_level", "language", "splits")
    return [dict(collection.corpus), *(getattr(collection, name) for name in names)]


@pytest.mark.parametrize("split", ["train", "dev", "test"])
def test_every_split_round_trips(write_files, split):
    directory = write_files({"pairs.csv": TABLE})
    convert(directory / "pairs.csv", directory / "out", language="fr")
    assert get_contents(load(directory / "out", split=split)) == get_contents(
        load(directory / "pairs.csv", split=split, language="fr")
    )


@pytest.mark.parametrize("name", ["trec-dl-2019", "native/nfl6", "native/longeval/web-2025"])
def test_public_collections_round_trip(shared, tmp_path, name):
    convert(shared / name, tmp_path)
    assert get_contents(load(tmp_path)) == get_contents(load(shared / name))


def test_failure_leaves_no_output(write_files):
    directory = write_files({"in/corpus.tsv": "a\tkite\nbroken\n", "in/queries.tsv": "q\tkite\n"})
    with pytest.raises(ResiftError, match="line 2"):
        convert(directory / "in", directory / "out")
    assert [path.name for path in directory.iterdir()] == ["in"]


def test_command_accepts_table_options_and_requires_overwrite(write_files, cli):
    directory = write_files({"pairs.csv": TABLE.replace("label", "stars").replace(",2,", ",Exact,")})
    options = ["--column", "label=stars", "--label-map", "Exact=2", "--json"]
    command = ["convert", str(directory / "pairs.csv"), "-o", str(directory / "out"), *options]
    counts = json.loads(CliRunner().invoke(app, command).stdout)
    assert counts == {"passages": 2, "queries": 3, "judgments": 3, "candidates": 3}
    rejected = cli(*command)
    assert rejected.returncode == 2
    assert "--overwrite" in rejected.stderr
    assert CliRunner().invoke(app, [*command, "--split", "train", "--overwrite"]).exit_code == 0
    assert load(directory / "out").splits == ("train",)
    assert sorted(path.name for path in directory.iterdir()) == ["out", "pairs.csv"]


def test_lone_surrogate_round_trips(write_files):
    directory = write_files({"pairs.jsonl": '{"query": "tea", "passage": "caf\\u00e9 \\ud800"}'})
    convert(directory / "pairs.jsonl", directory / "out")
    assert [text for _, text in load(directory / "out").corpus] == ["café \ud800"]


@pytest.mark.parametrize("name", ["notes.txt", "runs/mine.trec", "qrels/notes.txt"])
def test_overwrite_never_deletes_other_files(write_files, name):
    directory = write_files({"pairs.csv": TABLE})
    convert(directory / "pairs.csv", directory / "out")
    write_files({f"out/{name}": "mine"})
    with pytest.raises(ResiftError, match="would be lost"):
        convert(directory / "pairs.csv", directory / "out", overwrite=True)
    assert (directory / "out" / name).read_text() == "mine"


def test_source_is_never_the_output(write_files):
    directory = write_files({"pairs.csv": TABLE})
    convert(directory / "pairs.csv", directory / "out")
    with pytest.raises(ResiftError, match="input"):
        convert(directory / "out", directory / "out", split="train", overwrite=True)
