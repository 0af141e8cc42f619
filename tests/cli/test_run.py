import json
import re
import shutil
from functools import partial

import pytest

import resift
from resift.pipeline.demo import COLLECTION

pytest.importorskip("ir_measures")


@pytest.fixture
def run_demo_collection(run_command, tiny_model):
    return partial(
        run_command, "run", COLLECTION, "-o", "out.trec", "--model", tiny_model, "--precision", "fp32"
    )


def test_json_is_the_record_beside_the_run(run_demo_collection, tmp_path):
    process = run_demo_collection("--json", "-m", "P@1", "--plot", "gains.png")
    assert json.loads(process.stdout) == json.loads((tmp_path / "out.trec.json").read_text())
    assert json.loads(process.stdout)["means"]["ceiling"] == {"P@1": 1}
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_is_a_table_and_a_plot(run_demo_collection, tmp_path):
    process = run_demo_collection("--sweep-depth", "--fuse", "--plot", "sweep.svg")
    for expected in ("first stage", "fused", "ceiling", "ms per query", "Recommended", "5 held-out queries"):
        assert expected in process.stdout
    assert "recommended: depth" in (tmp_path / "sweep.svg").read_text()


def test_an_unrelated_plot_is_refused_before_the_run(run_demo_collection, tmp_path):
    (tmp_path / "photo.png").write_text("mine")
    process = run_demo_collection("--plot", "photo.png")
    assert (process.returncode, "--overwrite" in process.stderr) == (2, True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"photo.png": "mine"}


@pytest.mark.parametrize("name", ["first.svg", "data/figure.svg", "model/figure.svg"])
def test_a_plot_replaces_no_input_even_with_overwrite(run_command, tiny_model, tmp_path, name):
    shutil.copytree(COLLECTION, tmp_path / "data")
    shutil.copytree(tiny_model, tmp_path / "model")
    for path in ("first.svg", name):
        resift.retrieve(COLLECTION, 2, output=tmp_path / path)
    content = (tmp_path / name).read_bytes()
    inputs = "data", "--candidates", "first.svg", "--model", "model"
    process = run_command("run", *inputs, "-o", "out.trec", "--plot", name, "--overwrite")
    assert process.returncode == 2 and re.search(f"{name} is .* the input", process.stderr), process.stderr
    assert (tmp_path / name).read_bytes() == content
    assert not list(tmp_path.glob("out*"))
