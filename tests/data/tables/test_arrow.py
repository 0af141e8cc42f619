import tracemalloc

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_files import get_contents, list_dicts, write_table

import resift
from resift import ResiftError, load
from resift.data.passages import read_passages
from resift.data.trec import read_run

HEADER = ["qid", "query", "pid", "passage", "label"]
ROWS = [[1, "tea", "a", "Steep it", 1], [1, "tea", "b", "Kites", 0], [2, "kite", "b", "Kites", 1]]


@pytest.fixture
def expected():
    return get_contents(load(list_dicts([HEADER, *ROWS])))


def write_shards(directory, pattern):
    for index, row in enumerate(ROWS):
        write_table(directory / pattern.format(index, 3), [HEADER, row])
    return directory


def test_dictionaries_nulls_and_unused_columns(tmp_path, expected):
    rows = list_dicts([HEADER, ROWS[0], [None] * 5, *ROWS[1:]])
    frame = pd.DataFrame(rows).astype({"query": "category", "pid": "category"})
    frame["embedding"] = [[0.25, float("nan")] * 30] * 4
    frame["created"] = pd.Timestamp("2024-01-02 03:04:05.000000006", tz="UTC")
    frame["image"] = b"\xff"
    frame.index = [5, 3, 9, 1]
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    assert get_contents(load(tmp_path / "a.parquet")) == expected
    pl.DataFrame(rows).cast({"query": pl.Categorical}).write_ipc(tmp_path / "a.arrow")
    assert get_contents(load(tmp_path / "a.arrow")) == expected


@pytest.mark.parametrize(
    "pattern",
    [
        "part-0000{}-9b1deb4d-3b7d-4bad-abcd-2b0d7b3dcb6d-c000.snappy.parquet",
        "part.{}.parquet",
        "data/test-0000{}-of-0000{}.parquet",
        "test-0000{}-of-0000{}.parquet",
        "default/test/000{}.parquet",
    ],
)
def test_sharded_directory(write_files, pattern, expected):
    directory = write_files({"_SUCCESS": "", ".part-0.parquet.crc": "x", "_temporary/0/part-9.parquet": "x"})
    write_shards(directory, pattern)
    assert get_contents(load(directory)) == expected
    assert resift.evaluate(directory, {1: {"a": 1}}, "RR").means == {"RR": 0.5}


def test_shards_of_each_split(tmp_path):
    write_shards(tmp_path, "data/train-0000{}-of-0000{}.parquet")
    write_table(tmp_path / "data/validation-00000-of-00001.parquet", [HEADER, [3, "owl", "c", "Owls", 1]])
    assert load(tmp_path, split="dev").queries == {"3": "owl"}
    assert load(tmp_path, purpose="train").queries == {"1": "tea", "2": "kite"}


def test_partitions_are_columns(tmp_path):
    frame = pd.DataFrame(list_dicts([HEADER, *ROWS])).assign(
        split=["train", "train", "test"], qid=["01", "01", "a/b"]
    )
    frame.to_parquet(tmp_path / "pairs.parquet", partition_cols=["split", "qid"])
    assert load(tmp_path / "pairs.parquet").qrels == {"a/b": {"b": 1}}
    assert load(tmp_path / "pairs.parquet", split="train").qrels == {"01": {"a": 1, "b": 0}}


def test_sharded_parts_of_a_collection(write_files):
    directory = write_files({"data/corpus/_SUCCESS": ""})
    for index in range(2):
        write_table(directory / f"data/corpus/part-{index}.parquet", [["id", "text"], [index, "tea"]])
        write_table(
            directory / f"data/queries/queries-{index}-of-2.parquet", [["id", "text"], [index, "tea"]]
        )
        write_table(
            directory / f"data/qrels/test-{index}-of-2.parquet", [["qid", "pid", "score"], [index, 1, 1]]
        )
    collection = load(directory / "data", candidates=directory / "data/qrels")
    assert collection.qrels == collection.candidates == {"0": {"1": 1}, "1": {"1": 1}}
    assert list(collection.corpus) == read_passages(directory / "data/corpus") == [("0", "tea"), ("1", "tea")]
    assert resift.evaluate(directory / "data/qrels", {0: {1: 1}}, "RR").means == {"RR": 0.5}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pairs.parquet", "pairs_old.parquet"], "not shards of one name"),
        (["pairs_v1.parquet", "pairs_v2.parquet"], "not shards of one name"),
        (["pair/train-0.parquet", "triplet/train-0.parquet"], "not shards of one name"),
        (["train-0-of-3.parquet", "train-2-of-3.parquet"], "one of 3 shards, but its directory has 2"),
        (["part-0.parquet", "_delta_log/0.json"], "Delta table"),
    ],
)
def test_files_that_are_not_one_table(tmp_path, names, message):
    for name in names:
        write_table(tmp_path / name, [HEADER, *ROWS])
    with pytest.raises(ResiftError, match=message):
        load(tmp_path)


def test_shards_with_other_columns(tmp_path):
    write_table(tmp_path / "part-0.parquet", [HEADER, ROWS[0]])
    write_table(tmp_path / "part-1.parquet", [HEADER[:-1], ROWS[1][:-1]])
    with pytest.raises(ResiftError, match=r"part-1\.parquet has the columns"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_truncated_file(tmp_path, name):
    path = write_table(tmp_path / name, [HEADER, *ROWS])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ResiftError, match=f"{name} cannot be read"):
        load(path)
    with pytest.raises(ResiftError, match=f"absent-{name}"):
        read_run(tmp_path / f"absent-{name}")


def test_error_names_the_row_beyond_the_first_batch(tmp_path):
    rows = [["tea", f"text {index}", "1"] for index in range(1500)]
    with pytest.raises(ResiftError, match=r"a\.parquet, row 1501: the label is 'good'"):
        load(
            write_table(tmp_path / "a.parquet", [["query", "passage", "label"], *rows, ["tea", "x", "good"]])
        )


def test_texts_stay_on_disk(tmp_path):
    texts = [f"{index} " + "tea " * 1000 for index in range(10_000)]
    pq.write_table(pa.table({"query": ["tea"] * 10_000, "passage": texts}), tmp_path / "a.parquet")
    load(write_table(tmp_path / "imports.parquet", [HEADER, *ROWS]))
    tracemalloc.start()
    try:
        assert sum(1 for _ in load(tmp_path / "a.parquet").corpus) == 10_000
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(map(len, texts)) / 2


def test_blank_passage_takes_its_text_from_another_row(tmp_path):
    rows = [HEADER, [1, "tea", "a", None, 1], [1, "tea", "b", None, 0], [2, "kite", "a", "Kites", 1]]
    path = write_table(tmp_path / "a.parquet", rows)
    assert list(load(path).corpus) == list(load(list_dicts(rows)).corpus) == [("b", ""), ("a", "Kites")]
    with pytest.raises(ResiftError, match="row 4: the id 'a' came earlier"):
        load(write_table(path, [*rows, [2, "kite", "a", "Owls", 1]]))


def test_index_notices_a_changed_file(tmp_path):
    for passage_id in "ab":
        path = write_table(tmp_path / "a.parquet", [HEADER, [1, "tea", passage_id, "tea", 1]])
        assert list(resift.retrieve(path)["1"]) == [passage_id]


def test_datasets(tmp_path, expected):
    from datasets import ClassLabel, Dataset, DatasetDict, DatasetInfo, Features

    def make_dataset(rows, **features):
        table = pa.Table.from_pylist(list_dicts([HEADER, *rows]))
        info = DatasetInfo(features=Features({**Features.from_arrow_schema(table.schema), **features}))
        return Dataset(table, info=info, fingerprint="rows")

    dataset = make_dataset(ROWS)
    assert get_contents(load(dataset)) == expected
    assert load(dataset.select([2, 0], new_fingerprint="subset")).qrels == {"2": {"b": 1}, "1": {"a": 1}}
    assert load(DatasetDict(holdout=dataset)).split == "holdout"
    DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "saved")
    assert get_contents(load(tmp_path / "saved")) == expected

    # The integers of a ClassLabel index its names: here 0 is the relevant class.
    dataset = make_dataset(ROWS, label=ClassLabel(names=["Exact", "Irrelevant"]))
    dataset.to_parquet(tmp_path / "classes.parquet")
    for source in (dataset, tmp_path / "classes.parquet"):
        assert load(source, label_map={"Exact": 3, "Irrelevant": 0}).qrels["1"] == {"a": 0, "b": 3}
