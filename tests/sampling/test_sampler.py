import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from toy import save_toy_collection

import resift
from resift import Collection, Reranker, ResiftError
from resift.data.corpus import Corpus
from resift.sampling.groups import read_groups


def make_collection(texts, qrels, level=1, queries=None):
    """Every passage is a candidate for every query, in the order given."""
    queries = queries or {query: f"about {query}" for query in qrels}
    run = {query: {passage_id: -float(rank) for rank, passage_id in enumerate(texts)} for query in queries}
    return Collection(
        "test", Corpus.from_texts("test", texts), queries, qrels, run, level, "en", "train", ("train",)
    )


def make_texts(count):
    return {f"d{i}": f"text {i}" for i in range(1, count + 1)}


def get_negative_ids(group):
    return {passage.id for passage in group.negatives}


@pytest.mark.parametrize("source", ["retrieved", "random", "mixed"])
def test_no_relevant_passage_or_copy_of_one_is_a_negative(source):
    data = make_collection(make_texts(5) | {"d2": " TEXT  1"}, {"q": {"d1": 1, "d3": 1, "d5": 0}})
    training_set = resift.sample(data, num_negatives=3, negatives_from=source)
    assert {group.positive.id for group in training_set.groups} == {"d1", "d3"}
    assert [get_negative_ids(group) for group in training_set.groups] == [{"d4", "d5"}] * 2
    assert training_set.summary.shortfall == {"negatives": 2} and training_set.summary.judgments == 3
    assert "Shortfall: 2 negatives" in str(training_set) and "2 negatives repeat" in str(training_set)


def test_grades_between_the_two_levels_are_not_used():
    data = make_collection(
        make_texts(3), {"q": {"d1": 2, "d2": 1, "d3": 0, "missing": 0, "absent": 3}}, level=2
    )
    [group] = resift.sample(data, negatives_from="judged").groups
    assert (group.positive.id, get_negative_ids(group)) == ("d1", {"d3"})
    assert get_negative_ids(resift.sample(data, negatives_from="judged", negative_level=1).groups[0]) == {
        "d2",
        "d3",
    }


def test_queries_with_the_same_text_share_their_relevant_passages():
    data = make_collection(make_texts(3), {"a": {"d1": 1}, "b": {"d2": 1}}, queries={"a": "Tea", "b": "tea"})
    assert [get_negative_ids(group) for group in resift.sample(data).groups] == [{"d3"}] * 2


def test_negatives_come_from_the_requested_ranks():
    data = make_collection(make_texts(30), {"q": {"d1": 1}})
    assert get_negative_ids(resift.sample(data, skip_top=10, max_rank=13).groups[0]) == {"d11", "d12", "d13"}


def test_mixed_takes_from_each_source():
    data = make_collection(make_texts(300), {"q": {"d1": 1, "d300": 0}})
    negative_ids = get_negative_ids(
        resift.sample(data, negatives_from="mixed", max_rank=2, num_negatives=3).groups[0]
    )
    assert len(negative_ids) == 3 and negative_ids > {"d2", "d300"}


def test_queries_with_enough_positives_take_precedence():
    qrels = {f"q{i}": {f"d{j}": 1 for j in range(1, i + 1)} for i in range(1, 7)}
    data = make_collection(make_texts(40), qrels)
    training_set = resift.sample(data, num_queries=2, num_positives=5, num_negatives=1)
    assert {group.query_id for group in training_set.groups} == {"q5", "q6"}
    assert (training_set.summary.name, training_set.summary.shortfall, training_set.summary.repeated) == (
        "2/10",
        {},
        0,
    )
    training_set = resift.sample(data, num_queries=5, num_positives=5, min_positives=4)
    assert training_set.summary.shortfall == {"queries": 2, "positives": 1}


@given(
    texts=st.lists(st.sampled_from(["a", "A ", "b", "c", "d", "e", "f", "g", ""]), min_size=12, max_size=12),
    grades=st.lists(
        st.dictionaries(st.integers(0, 13), st.integers(-1, 3), min_size=1), min_size=1, max_size=4
    ),
    level=st.integers(1, 2),
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5)),
    source=st.sampled_from(["retrieved", "random", "mixed"]),
    seed=st.integers(0, 9),
)
def test_any_sample_is_valid_complete_and_deterministic(texts, grades, level, sizes, source, seed):
    corpus = {f"d{i}": text for i, text in enumerate(texts)}
    qrels = {f"q{i}": {f"d{j}": grade for j, grade in row.items()} for i, row in enumerate(grades)}
    assume(
        any(
            corpus.get(passage_id) and grade >= level
            for row in qrels.values()
            for passage_id, grade in row.items()
        )
    )
    data = make_collection(corpus, qrels, level)
    size_options = dict(zip(("num_queries", "num_positives", "num_negatives"), sizes, strict=True))
    training_set = resift.sample(data, **size_options, negatives_from=source, seed=seed)
    for group in training_set.groups:
        judged = qrels[group.query_id]
        relevant = {
            corpus.get(passage_id, "").strip().lower() for passage_id in judged if judged[passage_id] > 0
        }
        allowed = {text.strip().lower() for text in texts} - relevant - {""}
        negative_texts = [passage.text.strip().lower() for passage in group.negatives]
        assert judged[group.positive.id] >= level
        assert all(passage.text == corpus[passage.id] for passage in group.passages)
        assert set(negative_texts) <= allowed and len(set(negative_texts)) == len(negative_texts) == min(
            sizes[2], len(allowed)
        )
    summary = training_set.summary
    shortfall = summary.shortfall
    assert summary.queries + shortfall.get("queries", 0) == sizes[0]
    assert summary.positives + shortfall.get("positives", 0) == summary.queries * sizes[1]
    assert summary.negatives + shortfall.get("negatives", 0) == summary.positives * sizes[2]
    reordered = replace(data, queries=dict(reversed(data.queries.items())))
    assert (
        resift.sample(reordered, **size_options, negatives_from=source, seed=seed).groups
        == training_set.groups
    )


def test_a_smaller_sample_is_a_subset_only_with_the_same_seed(toy):
    small, large, other = (
        {group.query_id for group in resift.sample(toy, num_queries=count, seed=seed).groups}
        for count, seed in ((5, 0), (10, 0), (5, 1))
    )
    assert small < large and small != other


def test_a_teacher_scores_the_groups_and_drops_likely_false_negatives(minilm):
    texts = {
        "answer": "Paris is the capital of France.",
        "unjudged": "The capital of France is Paris.",
        "judged": "France's capital city is Paris.",
        "kite": "A kite needs wind.",
    }
    data = make_collection(
        texts, {"q": {"answer": 1, "judged": 0}}, queries={"q": "what is the capital of France"}
    )
    training_set = resift.sample(data, teacher=minilm, precision="fp32")
    [group] = training_set.groups
    assert get_negative_ids(group) == {"judged", "kite"} and training_set.summary.dropped == 1
    logits = Reranker(minilm, precision="fp32").logits(
        [(group.query, passage.text) for passage in group.passages]
    )
    assert [passage.teacher for passage in group.passages] == pytest.approx(logits, abs=1e-4)


def test_a_teacher_labels_a_collection_without_judgments(tmp_path, tiny_model):
    data = save_toy_collection(tmp_path / "data", judged=False)
    with pytest.raises(ResiftError, match="--teacher"):
        resift.sample(data)
    teacher = {"teacher": tiny_model, "precision": "fp32", "teacher_margin": 0}
    training_set = resift.sample(data, tmp_path / "set.jsonl", **teacher, num_queries=20, max_rank=8)
    assert len(training_set.groups) == 20 and training_set.summary.judgments == 0
    assert read_groups(tmp_path / "set.jsonl") == training_set.groups
    assert not (tmp_path / "set.jsonl.partial").exists()
    first_stage = resift.retrieve(data, 10)
    texts = dict(iter(resift.load(data).corpus))
    reranker = Reranker(tiny_model, precision="fp32")
    for group in training_set.groups:
        logits = reranker.logits(
            [(group.query, texts[passage_id]) for passage_id in first_stage[group.query_id]][:8]
        )
        assert group.negatives and group.positive.teacher == pytest.approx(max(logits), abs=1e-4)

    groups = resift.sample(data, **teacher, num_queries=5, skip_top=10).groups
    assert any(group.negatives for group in groups)
    assert not any(get_negative_ids(group) & first_stage[group.query_id].keys() for group in groups)


def test_the_command_writes_the_documented_rows_without_torch(toy, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from resift.cli.app import main; main()"
    arguments = ["sample", toy, "-o", tmp_path / "set.jsonl", "--num-queries", "25", "--num-negatives", "1"]
    process = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    assert "25 queries, 2 pairs per query" in process.stdout and "Judgments used: 25" in process.stdout
    row = json.loads((tmp_path / "set.jsonl").read_text().splitlines()[0])
    assert list(row) == ["version", "query_id", "query", "positive", "negatives"]
    assert list(row["positive"]) == list(row["negatives"][0]) == ["id", "text"]


def test_a_table_split_by_row_leaks_no_query(tmp_path):
    rows = ["tea,green tea,train", "Tea,black tea,test", "kite,red kite,train"]
    (tmp_path / "rows.csv").write_text("\n".join(["query,passage,split", *rows]))
    assert [group.query for group in resift.sample(tmp_path / "rows.csv").groups] == ["kite"]
    (tmp_path / "rows.csv").write_text("\n".join(["query,passage,split", *rows[:2]]))
    with pytest.raises(ResiftError, match="by query, not by row"):
        resift.sample(tmp_path / "rows.csv")


def test_bm25_orders_unordered_candidates_before_ranks_are_skipped():
    texts = make_texts(20) | {"d7": "tea tea", "d13": "tea and other words", "d15": "green tea"}
    data = make_collection(texts, {"q": {"d1": 1}}, queries={"q": "tea"})
    data = replace(data, candidates={"q": dict.fromkeys(texts, 0.0)})
    assert get_negative_ids(resift.sample(data, skip_top=1, max_rank=3).groups[0]) == {"d15", "d13"}


def test_only_a_training_set_is_replaced(toy, tmp_path):
    for seed in (0, 1):
        training_set = resift.sample(toy, tmp_path / "set.jsonl.gz", seed=seed)
    assert read_groups(tmp_path / "set.jsonl.gz") == training_set.groups
    (tmp_path / "other.csv").write_text("unrelated")
    with pytest.raises(ResiftError, match="not a training set"):
        resift.sample(toy, tmp_path / "other.csv")
    training_set = resift.sample(toy, tmp_path / "other.csv", overwrite=True)
    assert read_groups(tmp_path / "other.csv") == training_set.groups
    with pytest.raises(ResiftError, match="part of the input"):
        resift.sample(toy, toy / "corpus.jsonl", overwrite=True)


def test_an_unrelated_file_is_not_used_as_the_journal(toy, tiny_model, tmp_path):
    (tmp_path / "set.jsonl.partial").write_text("unrelated")
    with pytest.raises(ResiftError, match="--overwrite"):
        resift.sample(toy, tmp_path / "set.jsonl", teacher=tiny_model)
    assert (tmp_path / "set.jsonl.partial").read_text() == "unrelated"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_querys": 3}, "Did you mean num_queries"),
        ({"num_negatives": 0}, "num_negatives=0.*at least 1"),
        ({"skip_top": 10, "max_rank": 10}, "skip_top=10.*max_rank=10"),
        ({"negatives_from": "judged"}, "negatives_from='judged'.*--negatives-from retrieved"),
        ({"negative_level": 1}, "negative_level=1.*relevance_level=1"),
        ({"relevance_level": 2}, "grade 2 or more"),
        ({"candidates": {"q100": {"absent": 1.0}}}, "'absent'"),
    ],
)
def test_invalid_options_raise_errors_that_name_them(toy, options, message):
    with pytest.raises(ResiftError, match=message):
        resift.sample(toy, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"version": 2}', "version 2.*Upgrade"),
        ('{"query_id": "q", "que', "line 2"),
        ('{"query_id": 1, "query": "a", "positive": {"id": 1}, "negatives": []}', "an id and a text"),
    ],
)
def test_a_damaged_training_set_names_its_line(tmp_path, line, message):
    (tmp_path / "set.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(ResiftError, match=message):
        read_groups(tmp_path / "set.jsonl")
