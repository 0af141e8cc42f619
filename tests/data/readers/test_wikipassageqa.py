import pytest

from resift import ResiftError, load

HEADER = "QID\tQuestion\tDocumentID\tDocumentName\tRelevantPassages\n"
PASSAGES = {"document_passages.json": '{"5": {"10": "c", "0": "a", "2": "b"}, "6": {"0": "other"}}'}


def test_candidates_are_the_articles_passages(write_files):
    collection = load(write_files(PASSAGES | {"test.tsv": HEADER + '1\t"Why\t5\tA.html\t0,10\n'}))
    assert (collection.queries, collection.qrels) == ({"1": '"Why'}, {"1": {"5-0": 1, "5-10": 1}})
    assert collection.candidates == {"1": {"5-0": 0, "5-2": -2, "5-10": -10}}
    assert collection.passages(["5-0", "6-0"]) == {"5-0": "a", "6-0": "other"}


def test_missing_passage_error_names_line(write_files):
    with pytest.raises(ResiftError, match="line 2: article 5 has no passage '3'"):
        load(write_files(PASSAGES | {"test.tsv": HEADER + "1\tWhy\t5\tA.html\t3\n"}))


def test_published_questions_load_without_passages(shared):
    splits = [load(shared / "native/wikipassageqa", split=split) for split in ("train", "dev", "test")]
    assert [len(split.queries) for split in splits] == [3330, 416, 416]
    with pytest.raises(ResiftError, match=r"document_passages\.json"):
        list(splits[0].corpus)
