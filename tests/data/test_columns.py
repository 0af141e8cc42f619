"""Column roles in every kind of table."""

import io

import pytest

from resift import ResiftError, load
from resift.data.loading import load_judged
from resift.data.passages import read_passages
from resift.data.readers.detect import is_collection
from resift.data.trec import rank_passages, read_qrels, read_run


@pytest.fixture
def write_table(write_files):
    """Write CSV rows that are separated by ` / `, and return the path."""
    return lambda rows, name="a.csv": write_files({name: rows.replace(" / ", "\n")}) / name


def get_grades(collection):
    texts = dict(collection.corpus)
    return {
        texts[passage_id]: grade
        for grades in collection.qrels.values()
        for passage_id, grade in grades.items()
    }


def get_order(collection):
    [hits] = collection.candidates.values()
    assert len(set(hits.values())) == len(hits)
    return list(collection.passages(rank_passages(hits)).values())


@pytest.mark.parametrize("name", ["rating", "clicked", "target", "Judgment", "score"])
def test_label_names(write_table, name):
    collection = load(write_table(f"query,passage,{name} / tea,Steep it,3 / tea,Kites,0"))
    assert get_grades(collection) == {"Steep it": 3, "Kites": 0}


@pytest.mark.parametrize(
    ("rows", "role", "name"),
    [
        ("query,passage,stars / tea,Steep it,3 / tea,Kites,0", "label", "stars"),
        ("query,passage,verdict / tea,Steep it,good / kite,Tea,bad", "label", "verdict"),
        ("query,passage,category / tea,Steep it,Exact / tea,Kites,Irrelevant", "label", "category"),
        ("query,passage,stars,score / tea,Steep it,1,3 / tea,Kites,0,9", "label", "stars"),
        ("query,passage,rank,human_label / tea,Steep it,1,1", "label", "human_label"),
        ("query,positive,score / tea,Steep it,1 / tea,Kites,0", "label", "score"),
        ("query,passage,rating,clicked / tea,Steep it,3,0", "label", "rating"),
        ("query,passage,label,negative / tea,Steep it,1,Kites", "negative", ""),
        ("query,passage,label,es_score / tea,Steep it,1,2.5", "score", "es_score"),
        ("query,passage,label,distance / tea,Steep it,1,0.5", "rank", "distance"),
        ("query,passage,label,order / tea,Steep it,1,1", "rank", "order"),
        ("query,passage,label,result_order / tea,Steep it,1,1", "rank", "result_order"),
        ("query,passage,label,sim / tea,Steep it,1,0.5", "score", "sim"),
        ("query,passage,label,cosine / tea,Steep it,1,0.5", "score", "cosine"),
        ("query,passage,label,rank,position / tea,Steep it,1,1,2", "rank", "rank"),
        ("query,positive,mined_negative / tea,Steep it,Kites", "negative", "mined_negative"),
        ("query,passage,label,use / tea,Steep it,1,train / kite,Kites,1,test", "split", "use"),
        ("query,passage,label,set / tea,Steep it,1,train / kite,Kites,1,holdout", "split", "set"),
        ("query,text,body,label / tea,Steep it,Kites,1", "passage", "text"),
        ("query,passage,pos,label / tea,Steep it,1,1", "passage", "passage"),
        ("query,docno,docid,text,label / tea,a,0,Steep it,1", "passage_id", "doc"),
        ("search,passage,label / tea,Steep it,1", "query", "NAME"),
    ],
)
def test_ambiguous_table_error_lists_columns(write_table, rows, role, name):
    with pytest.raises(ResiftError, match=rf"a\.csv, line 1: .*--column {role}={name}") as raised:
        load(write_table(rows))
    assert rows.partition(" / ")[0].replace(",", ", ") in str(raised.value)


def test_columns_option_assigns_or_disables_role(write_table):
    path = write_table("Search Term,blurb,stars / tea,Steep it,3 / tea,Kites,0")
    columns = {"query": "search_term", "passage": "blurb"}
    assert get_grades(load(path, columns=columns | {"label": "stars"})) == {"Steep it": 3, "Kites": 0}
    assert get_grades(load(path, columns=columns | {"label": None})) == {"Steep it": 1, "Kites": 1}
    assert is_collection(path, columns=columns)


def test_metadata_is_not_label(write_table):
    path = write_table(",id,question,answer,url,category / 0,7,tea,Steep it,u1,drinks / 1,8,kite,Fly,u2,toys")
    assert get_grades(load(path)) == {"Steep it": 1, "Fly": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"grade": "label"}}, "unknown role 'grade'"),
        ({"columns": {"label": "stars"}}, "label=stars names no column"),
        ({"columns": {"rank": "postion"}}, "rank=postion names no column"),
        ({"columns": {"label": ["a", "b"]}}, "one column name"),
        ({"columns": "label=stars"}, "columns must be a dict"),
        ({"label_map": {"Exact": 0.5}}, "integer grade"),
        ({"label_map": {"Exact": 2, "exact": 1}}, "two grades"),
        ({"encoding": "zip"}, "encoding='zip'"),
    ],
)
def test_invalid_options(write_table, options, message):
    with pytest.raises(ResiftError, match=message):
        load(write_table("query,passage,label / tea,Steep it,1"), **options)


def test_search_score_orders_candidates_and_is_not_label(write_table):
    collection = load(write_table("query,passage,rating,score / tea,Steep it,1,3 / tea,Kites,0,9"))
    assert get_grades(collection) == {"Steep it": 1, "Kites": 0}
    assert get_order(collection) == ["Kites", "Steep it"]


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ("query,passage,position / q,b,2 / q,c,3 / q,a,1", {}),
        ("query,passage,rank / q,b,2e+00 / q,c,3.0 / q,a,1e+00", {}),
        ("query;passage;rank / q;b;2,0 / q;c;3,0 / q;a;1,0", {}),
        ("query,passage,score / q,b,0.5 / q,c,-1 / q,a,7.25", {}),
        ("query,passage,score / q,b,2 / q,c,1 / q,a,3", {"score": "score"}),
        ("query,passage,distance / q,b,0.2 / q,c,0.3 / q,a,0.1", {"rank": "distance"}),
        ("query,passage,rank,score / q,b,0,2 / q,c,0,1 / q,a,0,3", {}),
        ("query,passage,rank,new / q,b,1,2 / q,c,2,1 / q,a,3,3", {"score": "new"}),
    ],
)
def test_given_order_is_used(write_table, rows, columns):
    collection = load(write_table(rows), columns=columns)
    assert get_order(collection) == ["a", "b", "c"]
    assert collection.qrels == {}


def test_title_precedes_its_passage(write_table):
    collection = load(write_table("query,title,body,rank,label / tea,Tea,Steep it,1,1 / tea,Kites,,2,0"))
    assert get_grades(collection) == {"Tea Steep it": 1, "Kites": 0}


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("query,positive,negative,hard_negative", {}),
        ("anchor,passage,hard_negative_1,hard_negative_2", {}),
        ("query,good,bad,worse", {"passage": "good", "negative": ["bad", "worse"]}),
    ],
)
def test_every_negative_column_is_read(write_table, header, columns):
    collection = load(write_table(f"{header} / tea,Steep it,Kites,Owls"), columns=columns)
    assert get_grades(collection) == {"Steep it": 1, "Kites": 0, "Owls": 0}


def test_label_applies_to_positive_column(write_table):
    collection = load(write_table("anchor,positive,label / tea,Steep it,1 / tea,Kites,0"))
    assert get_grades(collection) == {"Steep it": 1, "Kites": 0}


@pytest.mark.parametrize("name", ["set", "Subset", "data_split"])
def test_split_column_names(write_table, name):
    path = write_table(f"query,passage,{name} / tea,Steep it,train / owl,Owls,val / kite,Kites,TEST")
    collection = load(path)
    assert collection.splits == ("test", "train", "dev")
    assert list(collection.queries.values()) == ["kite"]


def test_blank_passage_is_skipped(write_table, caplog):
    path = write_table("query,passage,label / tea,Steep it,1 / tea, ,0 / tea,Kites,0 / Total,,1")
    assert get_grades(load(path)) == {"Steep it": 1, "Kites": 0}
    assert "line 3: the passage is blank. 2 such" in caplog.text
    path = write_table("query,positive,negative / tea,Steep it,  / kite,,Owls")
    assert get_grades(load(path)) == {"Steep it": 1}
    rows = '{"query": "tea", "text": NaN, "label": 0} / {"query": "tea", "text": "Steep it", "label": 1}'
    assert get_grades(load(write_table(rows, "a.jsonl"))) == {"Steep it": 1}


def test_blank_passage_with_an_id_keeps_its_judgment(write_table):
    collection = load(write_table("query,pid,text,label / tea,a,,1 / tea,b,,0 / kite,b,Kites,1"))
    assert dict(collection.corpus) == {"a": "", "b": "Kites"}
    assert collection.qrels == {"q1": {"a": 1, "b": 0}, "q2": {"b": 1}}


def test_word_labels_need_a_label_map(write_table):
    path = write_table("query,passage,label / tea,Steep it,Exact / tea,Kites,irrelevant")
    label_map = {"Exact": 2, "Irrelevant": 0}
    with pytest.raises(ResiftError, match=r"line 2: the label is 'Exact'.*--label-map"):
        load(path)
    assert get_grades(load(path, label_map=label_map)) == {"Steep it": 2, "Kites": 0}
    assert read_qrels(write_table("q 0 a Exact", "qrels"), label_map=label_map) == {"q": {"a": 2}}


def test_used_and_ignored_columns_are_logged_once(write_table, caplog):
    caplog.set_level("INFO", "resift")
    path = write_table("question,body,rating,url,split / tea,Steep it,1,u,train / kite,Kites,1,u,test")
    load(path, purpose="train")
    assert caplog.messages == [
        f"{path}: columns used: query=question, passage=body, label=rating, split=split; ignored: url."
    ]


def test_columns_option_applies_to_all_files_of_directory(write_files, caplog):
    caplog.set_level("INFO", "resift")
    files = {
        "corpus.csv": "sku,name,blurb,text\na,Tea,Steep it,kite\n",
        "queries.csv": "id,search\nq,tea\n",
        "qrels.csv": "qid,docid,stars\nq,a,2\n",
    }
    columns = {"passage_id": "sku", "title": "name", "passage": "blurb", "query": "search", "label": "stars"}
    directory = write_files(files)
    collection = load(directory, columns=columns)
    assert get_grades(collection) == {"Tea Steep it": 2}
    assert list(collection.corpus.open_index("en").search("steep", 5)) == ["a"]
    assert caplog.text.count("passage_id=sku, title=name, passage=blurb; ignored: text") == 1
    changed = load(directory, columns=columns | {"passage": "text"})
    assert changed.corpus.open_index("en").search("steep", 5) == {}


def test_run_columns_may_be_absent_from_collection_table(write_table):
    table = write_table("qid,query,pid,passage,label / q,tea,a,Steep it,1")
    run = write_table("qid,pid,sim / q,a,0.5", "run.csv")
    assert load(table, candidates=run, columns={"score": "sim"}).candidates == {"q": {"a": 0.5}}
    assert load_judged(table, columns={"score": "sim"}).qrels == {"q": {"a": 1}}


def test_judgment_tables(write_table):
    assert read_qrels(write_table("qid,pid,rating,score / q,a,1,9 / q,b,,3")) == {"q": {"a": 1}}
    path = write_table("qid,pid,stars,score / q,a,1,9")
    with pytest.raises(ResiftError, match="--column label=stars"):
        read_qrels(path)
    assert read_qrels(path, columns={"label": "stars"}) == {"q": {"a": 1}}
    assert read_qrels(path, columns={"label": "score"}) == {"q": {"a": 9}}


def test_quepid_judgments_name_queries_by_text(write_files):
    files = {
        "corpus.tsv": "a\tSteep it\n",
        "queries.tsv": "q\tgreen tea\n",
        "qrels.csv": "query,docid,rating\ngreen tea,a,3.0\n",
    }
    directory = write_files(files)
    assert read_qrels(directory / "qrels.csv") == {"green tea": {"a": 3}}
    assert load(directory).qrels == {"q": {"a": 3}}


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        ("q,a,1,0 / q,b,2,0", {}, {"a": -1, "b": -2}),
        ("q,a,1,0 / q,b,2,0", {"score": "score"}, {"a": 0, "b": 0}),
        ("q,a,1,0 / q,b,,0", {}, {"a": 0, "b": 0}),
        ("q,a,1,3 / q,b,2,5", {}, {"a": 3, "b": 5}),
        ("q,a,1,3", {}, {"a": 3}),
    ],
)
def test_run_table_uses_rank_only_if_scores_tie(write_table, rows, columns, expected):
    assert read_run(write_table(f"qid,pid,rank,score / {rows}"), columns=columns) == {"q": expected}


def test_run_tables(write_table):
    assert read_run(write_table("qid,pid,position / q,a,2")) == {"q": {"a": -2}}
    assert read_run(write_table("qid,pid,rank,score / q,a,2,5"), columns={"rank": "rank"}) == {"q": {"a": -2}}
    with pytest.raises(ResiftError, match=r"qid, pid, sim\. .*--column score=NAME"):
        read_run(write_table("qid,pid,sim / q,a,2"))


def test_passage_files(write_table, monkeypatch):
    with pytest.raises(ResiftError, match="--column passage_id="):
        read_passages(write_table("id,doc_id,text / 0,a,tea"))
    with pytest.raises(ResiftError, match="no role 'label'"):
        read_passages(write_table("id,text / a,tea"), columns={"label": "text"})
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"sku,blurb\na,tea\n")))
    assert read_passages("-", columns={"passage": "blurb", "passage_id": "sku"}) == [("a", "tea")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding(write_files, encoding):
    path = write_files({"a.csv": "query,passage,label\r\ntea,Café,1\r\n".encode(encoding)}) / "a.csv"
    with pytest.raises(ResiftError, match="--encoding"):
        load(path)
    assert get_grades(load(path, encoding=encoding)) == {"Café": 1}
