"""The pages, and a working directory with small synthetic data under the names that they use."""

import csv
import json
import os
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from tiny import save_tiny_model
from toy import save_toy_collection

import resift
from resift.models.options import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
QUERY_COUNTS = {"train": 8, "dev": 6, "test": 6}
REAL_MODEL_PAGES = {"README.md", "models.md", "serving.md", "integrations.md"}
"""These pages get the real default model. All other models are tiny and random."""


@pytest.fixture(params=[ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem)
def page(request):
    return request.param


def save_pairs_table(path, collection_directory):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["query", "passage", "rank", "label", "split"])
        for split in QUERY_COUNTS:
            collection = resift.load(collection_directory, split=split)
            for query_id, hits in resift.retrieve(collection, 14).items():
                for rank, (passage_id, text) in enumerate(collection.passages(hits).items(), 1):
                    label = collection.qrels[query_id].get(passage_id, 0)
                    writer.writerow([collection.queries[query_id], text, rank, label, split])


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for name in ("nfcorpus", "medquad", "DATA"):
        save_toy_collection(directory / name, QUERY_COUNTS, others=13, words=2)
    with (directory / "nfcorpus/corpus.jsonl").open("a") as corpus:
        corpus.writelines(json.dumps({"_id": name, "text": name}) + "\n" for name in ("MED-10", "MED-14"))
    save_toy_collection(directory / "unjudged", {"train": 20}, words=2, judged=False)
    for name in ("trec-dl-2019", "trec-dl-2020"):
        data = save_toy_collection(directory / name, {"test": 24}, words=2)
        for run_name, depth in (("bm25", 8), ("splade", 6)):
            resift.retrieve(data, depth, output=data / f"runs/{run_name}.trec")
        (data / "collection.json").write_text(json.dumps({"candidates": "runs/bm25.trec"}))
    save_pairs_table(directory / "pairs.csv", directory / "medquad")
    return directory


@pytest.fixture
def working_directory(page, data_directory, tmp_path):
    """Empty for the README. Otherwise it has the collections, and a copy of docs/, examples/ and studies/."""
    directory = tmp_path / "checkout"
    directory.mkdir()
    if page.name != "README.md":
        shutil.copytree(data_directory, directory, dirs_exist_ok=True)
        for name in ("docs", "examples", "studies"):
            shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("results"))
    return directory


@pytest.fixture(scope="session")
def one_layer_model(tmp_path_factory):
    """The time to compile a checkpoint, which dominates a trial, grows with its layers."""
    return save_tiny_model(tmp_path_factory.mktemp("one-layer"), "bert", num_hidden_layers=1)


@pytest.fixture(scope="session")
def package_path(tmp_path_factory):
    """A directory with a copy of the package whose presets train for one epoch with one seed."""
    directory = tmp_path_factory.mktemp("package")
    package = shutil.copytree(Path(resift.__file__).parent, directory / "resift")
    for preset in package.glob("study/presets/*.toml"):
        text = re.sub(r"^epochs = \d+", "epochs = 1", preset.read_text(encoding="utf-8"), flags=re.MULTILINE)
        preset.write_text(f"seeds = [0]\n{text}", encoding="utf-8")
    return directory


@pytest.fixture
def environment(page, tmp_path, one_layer_model, hub, package_path, fork_server):
    """Environment variables for an offline hub cache that holds every model that the page names."""
    texts = (path.read_text(encoding="utf-8") for path in (page, *ROOT.glob("studies/cpu/*.toml")))
    models = dict.fromkeys(re.findall(r"cross-encoder/[\w-]+", " ".join(texts)), one_layer_model)
    models[DEFAULT_MODEL] = hub(DEFAULT_MODEL) if page.name in REAL_MODEL_PAGES else one_layer_model
    for name, directory in models.items():
        repository = fork_server.hub_cache / f"models--{name.replace('/', '--')}"
        for subdirectory in ("refs", "snapshots"):
            (repository / subdirectory).mkdir(parents=True)
        (repository / "refs/main").write_text(directory.name)
        (repository / "snapshots" / directory.name).symlink_to(directory)
    variables = fork_server.get_environment()
    if page.name == "README.md":  # Its commands run in a new interpreter, as they do for a user.
        variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    if "resift cache --clear" in page.read_text(encoding="utf-8"):  # Other tests reuse the session's cache.
        variables["RESIFT_CACHE"] = str(tmp_path / "cache")
    yield variables | {"PYTHONPATH": str(package_path), "RESIFT_API_KEY": "", "no_proxy": "*"}
    shutil.rmtree(fork_server.hub_cache)
