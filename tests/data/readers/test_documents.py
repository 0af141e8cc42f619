"""Documents as the corpus of a collection."""

import json

import pytest

import resift
from resift.data.corpus_loading import load_corpus

QUERIES = {"queries.jsonl": '{"_id": "q", "text": "kite"}\n'}
CORPUS = {"corpus.jsonl": '{"_id": "row", "text": "kite"}\n'}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    return directory


def list_sources(corpus):
    return [passage_id.partition("#")[0] for passage_id, _ in corpus]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"docs/a.md": "kite", "docs/b.txt": "owl", "docs/toc.json": "{}", "notes.md": "x"},
            ["a.md", "b.txt"],
        ),
        ({"corpus/a.txt": "Red kites glide."}, ["a.txt"]),
        ({"a.md": "kite", "qrels.txt": "q 0 a.md 1\n"}, ["a.md"]),
        ({"corpus/a.txt": '{"_id": "row", "text": "kite"}\n', "corpus/README.md": "x"}, ["row"]),
        (CORPUS | {"docs/a.md": "x", "docs/b.md": "x"}, ["row"]),
    ],
)
def test_the_corpus_beside_queries(tmp_path, files, expected):
    write_files(tmp_path, QUERIES | files)
    assert list_sources(resift.load(tmp_path).corpus) == expected
    assert list_sources(load_corpus(tmp_path, None, None)[0]) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"docs/a.md": "x", "collection.csv": "a,b", "test.csv": "a,b", "b.md": "x"}, ["b.md", "docs/a.md"]),
        (
            {"docs/a.txt": "x", "topics/db.txt": "x", "queries.txt": "Ask Ann."},
            ["docs/a.txt", "queries.txt", "topics/db.txt"],
        ),
        ({"README.md": "x"}, ["README.md"]),
        ({"README.md": "x", "collection.tsv": "row\tkite\n"}, ["row"]),
        (CORPUS | {"notes.md": "x"}, ["row"]),
        ({"README.md": "x", "test.csv": "query,passage_id,passage,label\nkite,row,red kite,1\n"}, ["row"]),
    ],
)
def test_the_corpus_without_queries(tmp_path, files, expected):
    assert list_sources(load_corpus(write_files(tmp_path, files), None, None)[0]) == expected


def test_a_readme_does_not_replace_a_missing_corpus(tmp_path):
    write_files(tmp_path, QUERIES | {"README.md": "kite"})
    with pytest.raises(resift.ResiftError, match="no corpus"):
        resift.load(tmp_path)


def test_conversion_keeps_the_ids_texts_and_sources(tmp_path):
    source = write_files(tmp_path / "notes", {"my kite.md": "# Kites\nThey glide."})
    with pytest.raises(resift.ResiftError, match=r"no queries.*resift search"):
        resift.load(source)
    assert resift.convert(source, tmp_path / "out") == {
        "passages": 1,
        "queries": 0,
        "judgments": 0,
        "candidates": 0,
    }
    row = json.loads((tmp_path / "out/corpus.jsonl").read_text())
    assert (row["title"], row["metadata"]) == ("Kites", {"file": "my kite.md", "offset": 8, "line": 2})
    write_files(source, QUERIES)
    resift.convert(source, tmp_path / "out", overwrite=True)
    assert json.loads((tmp_path / "out/corpus.jsonl").read_text()) == row
    assert dict(resift.load(tmp_path / "out").corpus) == dict(resift.load(source).corpus)
    assert resift.retrieve(tmp_path / "out") == resift.retrieve(source)
    (source / "queries.jsonl").unlink()
    with pytest.raises(resift.ResiftError, match="would be lost"):
        resift.convert(source, tmp_path / "out", overwrite=True)
