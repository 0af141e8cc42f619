import pytest

from resift import ResiftError, load

FILES = {
    "corpus.tsv": "a\tred kite\nb\tblue tit\n",
    "queries.tsv": "q1\tkite\nq2\ttit\nq3\tunjudged\n",
    "qrels/test.tsv": "query-id\tcorpus-id\tscore\r\nq1\ta\t1\r\nq1\tgone\t1\r\n",
    "qrels/dev.tsv": "q2\tb\t2\n",
    "first.trec": "q1 Q0 b 1 2 x\nq1 Q0 a 2 1 x\nq2 Q0 b 1 1 x\n",
    "collection.json": '{"relevance_level": 2, "language": "fr", "candidates": "first.trec"}',
}


def test_split_has_its_judged_queries_and_their_candidates(write_files):
    collection = load(write_files(FILES))
    assert (collection.queries, collection.qrels) == ({"q1": "kite"}, {"q1": {"a": 1, "gone": 1}})
    assert collection.candidates == {"q1": {"b": 2, "a": 1}}
    assert (collection.relevance_level, collection.language, collection.splits) == (2, "fr", ("dev", "test"))


def test_caller_overrides_the_collection(write_files):
    directory = write_files(FILES | {"first.trec": "never read"})
    collection = load(
        directory, split="dev", candidates={"q2": {"a": 1.0}}, relevance_level=1, language="de-AT"
    )
    assert (collection.candidates, collection.relevance_level, collection.language) == (
        {"q2": {"a": 1}},
        1,
        "de",
    )


def test_fetching_passages_builds_no_index(write_files, monkeypatch):
    directory = write_files(FILES)
    monkeypatch.setenv("RESIFT_CACHE", str(directory / "cache"))
    assert list(load(directory).passages(["b", "a", "b"]).items()) == [("b", "blue tit"), ("a", "red kite")]
    assert not (directory / "cache").exists()


def test_judged_query_without_text_is_reported(write_files, caplog):
    assert list(load(write_files(FILES | {"qrels/test.tsv": "q1\ta\t1\nq9\ta\t1\n"})).qrels) == ["q1"]
    assert "test.tsv, line 2: the query 'q9' has no text" in caplog.text


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"first.trec": "q1 Q0 a 1 2 x\nq1 Q0 z 2 1 x"}, {}, "first.trec, line 2: the passage 'z' is not in"),
        ({"corpus.tsv": "a\tx\nb\ty\na\tz\n"}, {}, "corpus.tsv, line 3: the id 'a' came earlier"),
        ({"queries.tsv": "q 1\tkite\n"}, {}, "queries.tsv, line 1: .* white space"),
        ({"qrels/test.tsv": "q9\ta\t1\n"}, {}, "test.tsv, line 1: the query 'q9' has no text"),
        ({"qrels/test.txt": "q1 0 a 1\n"}, {}, "are for the same split"),
        ({"collection.json": '{"level": 2}'}, {}, "any of: version, relevance_level"),
        ({"collection.json": '{"relevance_level": 1.5}'}, {}, "relevance_level is '1.5'"),
        ({"collection.json": '{"version": 2}'}, {}, "Upgrade"),
        ({}, {"split": "train"}, "one of: dev, test"),
        ({}, {"candidates": {"q9": {"a": 1.0}}}, "no query of the split 'test'"),
        ({}, {"candidates": {"q1": {"a": float("nan")}}}, "'a' has nan"),
        ({}, {"language": "French"}, "two-letter code"),
        ({}, {"relevance_level": 0}, "1 or more"),
    ],
)
def test_invalid_input_is_rejected(write_files, change, options, message):
    with pytest.raises(ResiftError, match=message):
        collection = load(write_files(FILES | change), **options)
        collection.passages(collection.candidates["q1"])


def test_missing_path_is_rejected(tmp_path):
    with pytest.raises(ResiftError, match="not a file or directory"):
        load(tmp_path / "absent")


def test_collection_keeps_its_options_when_loaded_again(write_files):
    first = load(write_files(FILES), split="dev", language="de")
    assert load(first) is first
    again = load(first, relevance_level=3)
    assert (again.split, again.relevance_level, again.candidates_file) == ("dev", 3, first.candidates_file)
    other = load(first, split="test")
    assert (other.queries, other.language, other.corpus) == ({"q1": "kite"}, "de", first.corpus)


def test_unjudged_queries_and_shards_are_logged(write_files, caplog):
    caplog.set_level("INFO")
    files = {name: FILES[name] for name in ("queries.tsv", "qrels/test.tsv")}
    load(write_files(files | {"corpus-1.tsv": "a\tkite\n", "corpus-2.tsv": "c\towl\n"}))
    assert "2 of 3 queries have no judgments" in caplog.text
    assert "corpus-1.tsv, corpus-2.tsv" in caplog.text
