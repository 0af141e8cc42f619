import pytest

from resift import ResiftError, load


@pytest.mark.parametrize(
    ("name", "split", "query_count", "judgment_count", "passage_count"),
    [
        ("msmarco-v1", "dev-subset", 6980, 7437, 1746),
        ("msmarco-v2", "dev", 3903, 4009, 6),
        ("longeval/sci-2025", "test", 1, 1, 4),
    ],
)
def test_published_files_have_expected_counts(
    shared, name, split, query_count, judgment_count, passage_count
):
    collection = load(shared / "native" / name)
    assert (collection.split, len(collection.queries), len(list(collection.corpus))) == (
        split,
        query_count,
        passage_count,
    )
    assert sum(map(len, collection.qrels.values())) == judgment_count


def test_null_abstract_gives_title_only(shared):
    [text] = load(shared / "native/longeval/sci-2025").passages(["44934830"]).values()
    assert text.endswith("terror films")


def test_trec_dl_loads_from_top1000_without_corpus(write_files):
    files = {
        "msmarco-test2019-queries.tsv.gz": "1\tkite\n2\tunjudged\n",
        "2019qrels-pass.txt": "1 Q0 7 3\n",
        "msmarco-passagetest2019-top1000.tsv.gz": '1\t7\tkite\t"red\x85kite\n2\t7\tx\t"red\x85kite\n',
    }
    collection = load(write_files(files))
    assert (collection.queries, collection.candidates, collection.relevance_level) == (
        {"1": "kite"},
        {"1": {"7": 0}},
        2,
    )
    assert collection.passages(["7"]) == {"7": '"red\x85kite'}


def test_each_split_of_ms_marco_v2_has_its_own_level_and_run(write_files):
    files = {
        "msmarco_v2_passage/msmarco_passage_00.gz": '{"pid": "p0", "passage": "kite", "docid": "d"}\n',
        "msmarco_v2_passage/msmarco_passage_01.gz": '{"pid": "p1", "passage": "tit", "docid": "d"}\n',
        "passv2_dev2_queries.tsv": "1\tkite\n",
        "passv2_dev2_qrels.tsv": "1\t0\tp0\t1\n",
        "2021_queries.tsv": "2\ttit\n",
        "2021.qrels.pass.final.txt": "2 0 p1 3\n",
        "2021_passage_top100.txt.gz": "2 Q0 p1 1 9.5 x\n",
    }
    dev = load(write_files(files), split="dev2")
    test = load(write_files(files), split="test2021")
    assert (dev.relevance_level, dev.candidates) == (1, None)
    assert (test.relevance_level, test.candidates) == (2, {"2": {"p1": 9.5}})
    assert dict(test.corpus) == {"p0": "kite", "p1": "tit"}


def test_qrels_load_from_csv(write_files):
    files = {"passages.csv": "id,text\na,kite", "queries.csv": "id,query\nq,kite"}
    assert load(write_files(files | {"qrels.csv": "Doc ID;Query ID;Label\na;q;2\n"})).qrels == {"q": {"a": 2}}


@pytest.mark.parametrize(
    "names",
    [
        ("passages.tsv", "collection_old.tsv"),
        ("corpus.tsv", "corpus2.tsv"),
        ("corpus_v1.tsv", "corpus_v2.tsv"),
        ("corpus-1.tsv", "docs-2.tsv"),
        ("passages.tsv", "docs/notes.tsv"),
    ],
)
def test_files_that_are_not_shards_are_not_merged(write_files, names):
    with pytest.raises(ResiftError, match=f"{names[0]}.* could be the corpus"):
        load(write_files(dict.fromkeys(names, "a\tkite\n") | {"queries.tsv": "q\tkite\n"}))


@pytest.mark.parametrize("pattern", ["docs{}.tsv", "corpus-0000{}-of-00002.tsv.gz", "corpus/file{}.tsv"])
def test_shards_are_merged(write_files, pattern):
    files = {pattern.format(0): "a\tkite\n", pattern.format(1): "b\towl\n", "queries.tsv": "q\tkite\n"}
    assert dict(load(write_files(files)).corpus) == {"a": "kite", "b": "owl"}
