import pytest

from resift import ResiftError, load


def get_labels(collection):
    texts = dict(collection.corpus)
    return {
        (collection.queries[query], texts[passage]): grade
        for query, grades in collection.qrels.items()
        for passage, grade in grades.items()
    }


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Question;Answer;Label\nkite;red kite;TRUE\nkite;blue tit;0,0\n"),
        ("a.tsv", "kite\tred kite\t1\nkite\tblue tit\t0\n"),
        ("a.tsv", "kite\tred kite\tyes\nkite\tblue tit\tno\n"),
        ("a.tsv.gz", "kite\tred kite\tblue tit\n"),
        ("a.csv", "query,positive,negative_1,negative_2\nkite,red kite,red kite,blue tit\n"),
        ("a.csv", "query,answer,negative\nkite,red kite,blue tit\n"),
        ("a.csv", "question,context,answer,score\nkite,red kite,red,1\nkite,blue tit,blue,0\n"),
        ("a.jsonl", '{"query": "kite", "pos": ["red kite"], "neg": ["blue tit", "red kite"]}'),
    ],
)
def test_table_layouts_give_equal_qrels(write_files, name, content):
    collection = load(write_files({name: content}) / name)
    assert get_labels(collection) == {("kite", "red kite"): 1, ("kite", "blue tit"): 0}
    assert list(collection.candidates["q1"].values()) == [0, 0], "row order would leak the labels"


def test_ids_and_ranks_are_kept(write_files):
    directory = write_files(
        {"dev.csv": "qid,query,pid,text,rank,label\n7,kite,b,tit,2,0\n7,kite,a,kite,1,1\n"}
    )
    assert load(directory, split="dev").candidates == {"7": {"a": -1, "b": -2}}


def test_pairs_without_negatives_have_no_candidates(write_files):
    collection = load(write_files({"faq.csv": "question,answer\nkite,red kite\ntit,blue tit\n"}) / "faq.csv")
    assert get_labels(collection) == {("kite", "red kite"): 1, ("tit", "blue tit"): 1}
    assert collection.candidates is None


def test_id_triples_resolve_to_texts(write_files):
    files = {
        "qidpidtriples.tsv": "1\t7\t8\n",
        "collection.tsv": "7\tx\n8\ty\n",
        "queries.train.tsv": "1\tq\n",
    }
    assert get_labels(load(write_files(files) / "qidpidtriples.tsv")) == {("q", "x"): 1, ("q", "y"): 0}


def test_ms_marco_triples(shared):
    collection = load(shared / "native/msmarco-v1/triples.train.small.head.tsv", split="train")
    assert sorted(get_labels(collection).values()) == [0] * 100 + [1] * 100


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("q,p,0.7", "line 2: the label is '0.7'"),
        ("q,p,1\nq,p,0", "line 3: the pair has the label 0, and 1 earlier"),
        ("q,p,1\n,r,0", "line 3: the query is empty"),
        ("q,p,1\nq,r", "line 3: 2 field"),
        ("", "no rows"),
    ],
)
def test_invalid_input_is_rejected(write_files, rows, message):
    with pytest.raises(ResiftError, match=message):
        load(write_files({"a.csv": f"query,passage,label\n{rows}"}) / "a.csv")


def test_json_row_without_its_label_is_unjudged(write_files):
    rows = '{"query": "kite", "text": "tit"}\n{"query": "kite", "text": "red kite", "label": 1}'
    assert get_labels(load(write_files({"a.jsonl": rows}) / "a.jsonl")) == {("kite", "red kite"): 1}


def test_json_row_without_rank_is_rejected(write_files):
    rows = '{"query": "kite", "text": "red kite", "rank": 1}\n{"query": "kite", "text": "tit"}'
    with pytest.raises(ResiftError, match="line 2: the rank"):
        load(write_files({"a.jsonl": rows}) / "a.jsonl")


def test_score_with_rank_is_not_label(write_files):
    collection = load(
        write_files({"a.csv": "query,chunkId,chunk,rank,score\nq,a,x,1,12\nq,b,y,2,7\n"}) / "a.csv"
    )
    assert (collection.qrels, collection.candidates) == ({}, {"q1": {"a": -1, "b": -2}})


def test_rows_of_one_positive_grade_are_not_their_own_candidates(write_files):
    assert load(write_files({"a.csv": "query,passage,label\nq,x,3\nr,y,3\n"}) / "a.csv").candidates is None
