import pytest

from resift import ResiftError, load, retrieve

PAGE = "<DOC>\n<DOCNO>doc1</DOCNO>\n<TEXT>\na < b & c\n</TEXT>\n</DOC>\n"


def test_2025_ids_match_the_judgments(shared):
    collection = load(shared / "native/longeval/web-2025")
    assert (collection.split, collection.language) == ("2022-06", "fr")
    assert (
        retrieve(collection)["4772"].keys() == collection.qrels["4772"].keys() == {"16961", "25648", "19467"}
    )


@pytest.mark.parametrize(
    ("split", "name", "count"), [("train", "train.txt", 9656), ("heldout", "heldout-test.txt", 1420)]
)
def test_2023_layout_loads(shared, write_files, split, name, count):
    qrels = (shared / "native/longeval/web-2023" / name).read_text()
    queries = "".join(f"{line.split()[0]}\tquery\n" for line in qrels.splitlines())
    files = {"Documents/Trec/1.txt": PAGE, f"Queries/{split}.tsv": queries, f"Qrels/{name}": qrels}
    collection = load(
        write_files({f"publish/French/{path}": text for path, text in files.items()}), split=split
    )
    assert sum(map(len, collection.qrels.values())) == count
    assert dict(collection.corpus) == {"doc1": "a < b & c"}


@pytest.mark.parametrize("rest", [PAGE[:-8], PAGE[:-7] + PAGE])
def test_malformed_page_error_names_line(write_files, rest):
    directory = write_files(
        {"Trec/2022-06_fr/1.trec": PAGE + rest, "queries/2022-06_queries.txt": "1\tloi\n"}
    )
    with pytest.raises(ResiftError, match=r"1\.trec, line 7"):
        list(load(directory).corpus)
