import pytest

from resift import ResiftError, convert, load, retrieve
from resift.data.options import TableOptions
from resift.data.readers.catalog import get_relevance_level
from resift.data.readers.detect import open_source


@pytest.fixture
def ir_datasets(monkeypatch, tmp_path):
    monkeypatch.setenv("IR_DATASETS_HOME", str(tmp_path / "home"))
    import ir_datasets

    return ir_datasets


@pytest.fixture
def dataset(ir_datasets, write_files):
    directory = write_files(
        {"docs": "a\tred kite\nb\tblue tit\n", "queries": "q\tkites\n", "qrels": "q 0 a 1\n"}
    )
    return ir_datasets.create_dataset(*(str(directory / name) for name in ("docs", "queries", "qrels")))


def test_dataset_object_loads_and_converts(dataset, tmp_path):
    collection = load(dataset)
    assert collection.passages(["b"]) == {"b": "blue tit"}
    assert list(retrieve(collection)["q"]) == list(collection.qrels["q"]) == ["a"]
    assert convert(dataset, tmp_path / "out")["passages"] == 2


def test_child_ids_are_splits(ir_datasets, dataset, write_files):
    run = ir_datasets.util.LocalDownload(write_files({"run": "q Q0 b 1 2.5 x\n"}) / "run")
    ir_datasets.registry.register("birds", ir_datasets.Dataset(dataset.docs_handler()))
    ir_datasets.registry.register("birds/train", dataset)
    ir_datasets.registry.register(
        "birds/dev", ir_datasets.Dataset(dataset, ir_datasets.formats.TrecScoredDocs(run))
    )
    for collection in (load("birds", split="dev"), load("birds/dev")):
        assert (collection.split, collection.candidates) == ("dev", {"q": {"b": 2.5}})
        assert collection.passages(["b"]) == {"b": "blue tit"}
        with pytest.raises(ResiftError, match="'z' is not in birds"):
            collection.passages(["z"])
    assert list(retrieve(load("birds", split="train"))["q"]) == ["a"]


def test_unknown_id_is_rejected(ir_datasets):
    with pytest.raises(ResiftError, match="not a file, a directory or an ir_datasets id"):
        load("no/such-thing")


@pytest.mark.parametrize(
    ("name", "level"),
    [
        ("antique/test", 3),
        ("antique/train/split200-valid", 3),
        ("msmarco-passage/trec-dl-2019/judged", 2),
        ("msmarco-passage-v2/trec-dl-2023", 2),
        ("beir/msmarco/test", 2),
        ("trec-cast/v1/2020", 2),
        ("clinicaltrials/2021/trec-ct-2021", 2),
        ("codec", 2),
        ("msmarco-passage/dev/small", 1),
        ("msmarco-document/trec-dl-2019", 1),
        ("cord19/trec-covid", 1),
        ("beir/scifact/test", 1),
    ],
)
def test_relevance_levels(ir_datasets, name, level):
    assert get_relevance_level(name, ir_datasets.load(name)) == level


def test_relevance_level_follows_grade_definitions(ir_datasets, dataset, tmp_path):
    definitions = ir_datasets.load("antique/test").qrels_defs()
    qrels = ir_datasets.formats.TrecQrels(ir_datasets.util.LocalDownload(tmp_path / "qrels"), definitions)
    graded = ir_datasets.Dataset(dataset.docs_handler(), dataset.queries_handler(), qrels)
    assert load(graded).relevance_level == 3


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("wikir/en1k", {"train", "dev", "test"}),
        ("wikir/en1k/validation", {"dev"}),
        ("antique/train/split200-valid", {"dev"}),
    ],
)
def test_split_names_are_canonical(ir_datasets, name, splits):
    assert open_source(name, TableOptions()).splits.keys() == splits
