import pytest
from table_files import write_table

from resift import ResiftError, load
from resift.data.trec import read_qrels


def write_log(tmp_path, name, labels, passage_ids="abcde"):
    rows = [["q", "tea", key, f"text {key}", label] for key, label in zip(passage_ids, labels, strict=False)]
    return write_table(tmp_path / "a.csv", [["qid", "query", "pid", "passage", name], *rows])


@pytest.mark.parametrize(
    ("name", "columns"), [("clicked", {}), ("clicks", {}), ("label", {"clicks": "label"})]
)
@pytest.mark.parametrize("labels", [[0, 0, 3, ""], [3, 0, 0, 1]])
def test_repeated_pair_has_its_highest_click_count(tmp_path, name, columns, labels):
    path = write_log(tmp_path, name, labels, "abaa")
    assert load(path, columns=columns).qrels == read_qrels(path, columns=columns) == {"q": {"a": 3, "b": 0}}


def test_repeated_click_has_its_best_rank():
    rows = [
        {"query": "tea", "pid": "a", "text": "Steep it", "position": rank, "clicked": 0} for rank in (3, 1, 2)
    ]
    assert load(rows).candidates == {"q1": {"a": -1}}


@pytest.mark.parametrize(
    "rates",
    [[0.4, 0.3, 0.11, 0.0001, 0], ["40%", "30%", "11 %", "0.01%", "0%"], [1, 0.75, "0,5", 0.25, 0.0]],
)
def test_click_rates_are_graded_within_each_query(tmp_path, rates):
    path = write_log(tmp_path, "CTR", rates)
    assert load(path).qrels == read_qrels(path) == {"q": {"a": 4, "b": 3, "c": 2, "d": 1, "e": 0}}


def test_query_without_clicks_has_no_relevant_passage():
    rows = [{"qid": "q", "pid": "a", "click_rate": 0}, {"qid": "r", "pid": "a", "click_rate": 0.02}]
    assert read_qrels(rows) == {"q": {"a": 0}, "r": {"a": 4}}


@pytest.mark.parametrize(("labels", "passage_ids"), [([0.5, 0], "ab"), ([1, 0], "aa")])
def test_other_labels_name_the_option(tmp_path, labels, passage_ids):
    with pytest.raises(ResiftError, match="--column clicks=NAME"):
        load(write_log(tmp_path, "rating", labels, passage_ids))


@pytest.mark.parametrize("label", ["-0.5", "inf", "often"])
def test_invalid_click_rate(tmp_path, label):
    with pytest.raises(ResiftError, match=f"line 2: the label is '{label}'"):
        load(write_log(tmp_path, "ctr", [label]))


def test_clicks_do_not_replace_judgments():
    row = {"qid": "q", "pid": "a", "clicks": 9}
    assert read_qrels([row | {"label": 1}]) == {"q": {"a": 1}}
    with pytest.raises(ResiftError, match="--column label=human_label"):
        read_qrels([row | {"human_label": 1}])
    with pytest.raises(ResiftError, match="both label and clicks"):
        read_qrels([row], columns={"label": "a", "clicks": "b"})
