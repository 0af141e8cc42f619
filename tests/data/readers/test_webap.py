import statistics

import pytest

from resift import ResiftError, load


def make_page(query, blocks):
    text = "".join(f"<{tag}><SENTENCE>{'word ' * words}</SENTENCE></{tag}>" for tag, words in blocks)
    return f"<DOC><DOCNO>GX-{query}</DOCNO><TARGET_QID>{query}</TARGET_QID><TEXT>{text}</TEXT></DOC>"


@pytest.fixture
def directory(write_files):
    graded = make_page(701, [("FAIR", 10), ("GOOD", 40), ("NONE", 40_000), ("EXCEL", 50), ("PERFECT", 60)])
    queries = '{"queries": [{"number": "701", "text": "oil"}, {"number": 702, "text": "no answer"}]}'
    pages = f"<ROOT>{graded}{make_page(702, [('NONE', 99)])}</ROOT>"
    return write_files({"gradedText/grade.trectext_patched": pages, "gradedText/gov2.query.json": queries})


def get_negative_lengths(directory, **options):
    collection = load(directory, **options)
    return [
        len(text.split()) for passage_id, text in collection.corpus if not collection.qrels["701"][passage_id]
    ]


def test_grades_and_candidates(directory):
    collection = load(directory)
    assert collection.queries == {"701": "oil"}
    assert [grade for grade in collection.qrels["701"].values() if grade] == [1, 2, 3, 4]
    assert collection.candidates["701"].keys() == collection.qrels["701"].keys()


# 42.2 is the mean of N(40, 18.7) above 9.5.
@pytest.mark.parametrize(("rule", "mean"), [("normal", 42.2), ("empirical", 40), ("uniform", 35)])
def test_negative_lengths_follow_distribution_and_seed(directory, rule, mean):
    lengths = get_negative_lengths(directory, negatives=rule)
    assert statistics.fmean(lengths) == pytest.approx(mean, abs=1.5)
    assert min(lengths) >= 10
    assert 0 <= 40_000 - sum(lengths) < 10
    assert (set(lengths[:-1]) == {10, 40, 50, 60}) == (rule == "empirical")
    assert lengths == get_negative_lengths(directory, negatives=rule)
    assert lengths != get_negative_lengths(directory, negatives=rule, seed=1)


def test_malformed_xml_error_names_line(directory):
    (directory / "gradedText/grade.trectext_patched").write_text("<ROOT><TARGET_QID>\n&</ROOT>")
    with pytest.raises(ResiftError, match="line 2"):
        load(directory)
