import pytest
from hypothesis import given
from hypothesis import strategies as st

from resift import ResiftError, load
from resift.data.collection import Collection
from resift.data.corpus import Corpus
from resift.data.splits import choose_split, find_dev_queries, hold_out_queries, select_fold_texts

FILES = {
    "corpus.tsv": "a\tred kite\n",
    "queries.tsv": "1\tkite\n2\towl\n3\tOWL \n4\ttit\n",
    "qrels/train.tsv": "1\ta\t1\n2\ta\t1\n",
    "qrels/test.tsv": "3\ta\t1\n",
}


@pytest.mark.parametrize("name", ["valid", "val", "validation", "Dev"])
@pytest.mark.parametrize("layout", ["column", "tables", "subdirectory", "file names"])
def test_validation_is_dev(write_files, name, layout):
    files = {
        "column": {"a.csv": f"query,passage,split\nkite,x,test\ntit,y,{name}\n"},
        "tables": {"test.csv": "query,passage\nkite,x\n", f"{name}.csv": "query,passage\ntit,y\n"},
        "subdirectory": FILES | {f"qrels/{name}.tsv": "4\ta\t1\n"},
        "file names": FILES | {f"qrels.{name}.tsv": "4\ta\t1\n"},
    }[layout]
    path = write_files(files) / ("a.csv" if layout == "column" else "")
    for dev in (
        load(path, split=name),
        load(path, split="dev"),
        load(path, purpose="tune"),
        find_dev_queries(load(path)),
    ):
        assert (dev.split, list(dev.queries.values())) == ("dev", ["tit"])


def test_dev_and_validation_together_stay_separate(write_files):
    directory = write_files(FILES | {"qrels/dev.tsv": "4\ta\t1\n", "qrels/validation.tsv": "3\ta\t1\n"})
    assert list(load(directory, split="dev").queries) == ["4"]
    assert list(load(directory, split="validation").queries) == ["3"]


@pytest.mark.parametrize(
    ("available", "purpose", "expected"),
    [
        ("train dev test", "evaluate", "test"),
        ("train dev test", "train", "train"),
        ("train dev test", "validate", "dev"),
        ("train dev test", "tune", "dev"),
        ("train test", "tune", "train"),
        ("2022-06", "evaluate", "2022-06"),
        ("test", "train", "test"),
    ],
)
def test_default_splits(available, purpose, expected):
    assert choose_split("data", available.split(), None, purpose) == expected


def test_test_split_is_never_a_fallback():
    with pytest.raises(ResiftError, match="no judged dev split"):
        choose_split("data", ["train", "test"], None, "validate")
    with pytest.raises(ResiftError, match="no split 'dev'"):
        choose_split("data", ["test"], "dev")


def test_training_excludes_copies_of_test_queries(write_files):
    assert load(write_files(FILES), purpose="train").queries == {"1": "kite"}


def test_training_excludes_test_queries_that_are_judged_by_text(write_files):
    files = {
        "corpus.tsv": "a\tSteep it\n",
        "queries.tsv": "q\tgreen tea\nr\tkite\n",
        "qrels/train.csv": "query,docid,rating\ngreen tea,a,1\nkite,a,1\n",
        "qrels/test.csv": "query,docid,rating\ngreen tea,a,1\n",
    }
    assert load(write_files(files), purpose="train").queries == {"r": "kite"}


@pytest.mark.parametrize("name", ["dev.small", "dev2", "eval", "eval.small"])
def test_training_excludes_queries_of_every_evaluation_split(write_files, name):
    files = FILES | {"qrels/test.tsv": "4\ta\t1\n", f"qrels/{name}.tsv": "3\ta\t1\n"}
    assert load(write_files(files), purpose="train").queries == {"1": "kite"}


def test_training_excludes_test_queries_in_another_unicode_form(write_files):
    files = FILES | {"queries.tsv": "1\tkite\n2\tcaf\u00e9\n3\tCAFE\u0301\n"}
    assert load(write_files(files), purpose="train").queries == {"1": "kite"}


@pytest.mark.parametrize("name", ["dev.small", "dev2"])
@pytest.mark.parametrize("unjudged_dev", [{}, {"queries.dev.tsv": "4\ttit\n"}])
def test_dev_variant_is_used_if_dev_has_no_judgments(write_files, name, unjudged_dev):
    dev = find_dev_queries(load(write_files(FILES | unjudged_dev | {f"qrels/{name}.tsv": "4\ta\t1\n"})))
    assert (dev.split, dev.queries) == (name, {"4": "tit"})


def test_unreadable_test_split_fails_training_load(write_files):
    with pytest.raises(ResiftError, match=r"test split .* cannot be read.*test\.tsv, line 1"):
        load(write_files(FILES | {"qrels/test.tsv": "broken\n"}), purpose="train")


def test_dev_queries_exclude_copies_of_reported_queries(write_files):
    collection = load(write_files(FILES | {"qrels/dev.tsv": "2\ta\t1\n4\ta\t1\n"}))
    assert find_dev_queries(collection).queries == {"4": "tit"}


@given(st.sets(st.text("abc", min_size=1), min_size=1), st.integers(1, 4))
def test_duplicate_queries_stay_in_one_partition(texts, max_count):
    queries = {text: text for text in texts} | {f"copy {text}": f" {text.upper()}" for text in texts}
    held_out, rest = hold_out_queries(Collection("data", Corpus.from_texts("data", {}), queries), max_count)
    assert held_out.queries | rest.queries == queries
    assert len(held_out.queries) == 2 * min(max_count, len(texts) // 5)
    assert all((text in rest.queries) == (f"copy {text}" in rest.queries) for text in texts)
    folds = [select_fold_texts(queries.values(), index, 3) for index in range(3)]
    assert sorted(text for fold in folds for text in fold) == sorted(texts)
