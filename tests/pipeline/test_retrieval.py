import ir_measures
import pytest

from resift import ResiftError, load, retrieve


def retrieve_ids(directory, corpus, queries, depth):
    (directory / "corpus.tsv").write_text(corpus)
    (directory / "queries.tsv").write_text(queries)
    return [list(hits) for hits in retrieve(load(directory), depth).values()]


def test_a_query_is_text_and_never_syntax(tmp_path):
    queries = "1\tkite\n2\tzzzz\n3\tthe\n4\tc++ AND (kite\n"
    assert retrieve_ids(tmp_path, "a\tred kite\nb\t\n", queries, 10) == [["a"], [], [], ["a"]]


def test_a_query_in_the_corpus_is_not_its_own_answer(tmp_path):
    assert retrieve_ids(tmp_path, "1\tred kite\n2\ta kite flew\n", "1\tred kite\n2\tit flew\n", 1) == [
        ["2"],
        ["2"],
    ]


@pytest.mark.parametrize(
    ("corpus", "depth", "message"),
    [("", 1, "no passages"), ("a\tx\na\ty\n", 1, "line 2: the id 'a'"), ("a\tx\n", 0, "1 or more")],
)
def test_bad_input(tmp_path, corpus, depth, message):
    with pytest.raises(ResiftError, match=message):
        retrieve_ids(tmp_path, corpus, "q\tx\n", depth)


@pytest.mark.parametrize(("name", "expected"), [("nfcorpus", 0.321), ("scifact", 0.684)])
def test_reference_quality(shared, name, expected):
    collection = load(shared / name)
    measure = ir_measures.nDCG @ 10
    assert measure.calc_aggregate(collection.qrels, retrieve(collection)) == pytest.approx(
        expected, abs=0.001
    )
