"""Writes a file of each format with the installed resift, in a directory named for its version.

    PYTHONPATH=tests python tests/formats/store.py

Run it for a release that changes a format. The tests open every directory. Never change a stored file.
"""

import json
import os
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

from compression_costs import patch_timings
from tiny import make_random_pairs, save_tiny_model
from toy import NO_DROPOUT, save_toy_collection

import resift
from resift.models.artifacts import ARTIFACT_DIRECTORY
from resift.training import loop

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "max_position_embeddings": 64}
SCORING = {"model": "start", "precision": "fp32"}
TRAINING = SCORING | {"num_negatives": 2, "learning_rate": 3e-3, "batch_size": 4, "epochs": 2}
SPEC = """data = "collection"
seeds = [0, 1]
measures = ["nDCG@10"]
arms = [{ name = "infonce" }, { name = "pairwise", loss = "pairwise", max_length = 32 }]

[options]
model = "start"
num_negatives = 2
learning_rate = 3e-3
epochs = 1
depth = 4
"""


def save_and_stop(*args, save=loop.save_state):
    save(*args)
    raise KeyboardInterrupt


def store_inputs():
    def scale_down_layers(model):
        """Layers that change little let a cascade stop early."""
        for name, weight in model.bert.encoder.named_parameters():
            if "output.dense" in name:
                weight.mul_(0.1)

    save_tiny_model(Path("start"), "bert", edit=scale_down_layers, **SIZES, **NO_DROPOUT)
    with tempfile.TemporaryDirectory() as temporary_directory:
        toy = save_toy_collection(Path(temporary_directory), {"train": 12, "dev": 6, "test": 6}, others=4)
        for file in (toy / "qrels").iterdir():
            file.write_text(file.read_text().replace("\t1\n", "\t2\n"))
        run = toy / "first.trec"
        with run.open("w") as lines:
            for split in ("train", "dev", "test"):
                for query, hits in resift.retrieve(resift.load(toy, split=split), 4).items():
                    lines.writelines(
                        f"{query} Q0 {hit} {rank} {-rank} first\n" for rank, hit in enumerate(hits, 1)
                    )
        (toy / "collection.json").write_text(json.dumps({"candidates": run.name}))
        resift.convert(toy, "collection", relevance_level=2, language="fr")


def store_runs():
    options = {"model": resift.Reranker(**SCORING), "sweep_depth": True, "fuse": True}
    resift.run("collection", "run.trec", **options)
    resift.run("collection", "run.csv", **options)
    resift.retrieve("collection", 4, output="bm25.trec")
    with (
        patch("resift.pipeline.reranking.save_run_and_record", side_effect=KeyboardInterrupt),
        suppress(KeyboardInterrupt),
    ):
        resift.run("collection", "stopped.trec", **options)


def store_training():
    resift.sample("collection", "groups.jsonl", num_negatives=2, teacher="start", teacher_margin=-1000)
    merger_options = {"max_length": 24, "merger": "transformer", "merger_size": 4}
    assert resift.train("collection", "trained", **TRAINING, **merger_options).kept == "trained"

    with patch.object(loop, "save_state", save_and_stop), suppress(KeyboardInterrupt):
        resift.train("collection", "stopped", **TRAINING)
    with tempfile.TemporaryDirectory() as temporary_directory:
        uninterrupted = resift.train("collection", Path(temporary_directory) / "model", **TRAINING)
    pairs = make_random_pairs((1, 8, 45))
    logits = resift.Reranker("trained", precision="fp32").logits(pairs).tolist()
    expected = {
        "pairs": pairs,
        "logits": logits,
        "training": TRAINING,
        "losses": uninterrupted.history.losses,
    }
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def store_study():
    Path("spec.toml").write_text(SPEC)
    assert not resift.run_study("spec.toml", "study").failures
    with patch.object(loop, "save_state", save_and_stop), suppress(KeyboardInterrupt):
        resift.run_study("spec.toml", "stopped-study")


def store_cascade():
    with tempfile.TemporaryDirectory() as temporary_directory:
        toy = save_toy_collection(Path(temporary_directory) / "toy", {"dev": 100}, others=19)
        ranker = resift.Reranker(**SCORING)
        fitted = resift.calibrate(toy, model=ranker, depth=20, keep=0.8)
    assert fitted.rules
    assert any(Path("start", ARTIFACT_DIRECTORY).glob("cascade-*.npz"))
    texts = [text for _, text in make_random_pairs([7] * 20)]
    indices = [hit.index for hit in ranker.rerank("100 code", texts, 3, cascade=True)]
    expected = {"fitted": fitted.to_dict(), "query": "100 code", "texts": texts, "found": indices}
    Path("cascade.json").write_text(json.dumps(expected, indent=2) + "\n")


def store_compressed_model():
    with patch_timings():
        resift.compress("collection", "compressed", model="start", speedup=1.6, training_tokens=2000)
    pairs = make_random_pairs((1, 8, 45))
    logits = resift.Reranker("compressed", precision="fp32").logits(pairs).tolist()
    Path("compressed.json").write_text(json.dumps({"pairs": pairs, "logits": logits}, indent=2) + "\n")


def clean_files():
    """Delete large files that no test reads, and make absolute paths relative."""
    root = Path.cwd()
    for file in list(root.rglob("*.*")):
        if file.suffix in (".png", ".html", ".tex", ".md", ".lock"):
            file.unlink()
        elif file.suffix == ".json":
            file.write_text(file.read_text().replace(f"{root}/", ""))


if __name__ == "__main__":
    (directory := Path(__file__).parent / resift.__version__).mkdir()
    with chdir(directory), tempfile.TemporaryDirectory() as cache:
        os.environ["RESIFT_CACHE"] = cache
        store_inputs()
        store_runs()
        store_training()
        store_study()
        store_compressed_model()
        store_cascade()
        clean_files()
