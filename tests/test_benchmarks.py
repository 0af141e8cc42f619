"""The imports of every benchmark resolve, and peers are selected by their error and speed."""

import ast
import inspect
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
PEER_PACKAGES = {"bm25s", "gguf", "nncf", "onnxruntime", "openvino", "optimum", "Stemmer"}
"""The benchmarks import these only in the virtual environments of the peers."""


def get_imported_package(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
    return None


def check_imports(source):
    """Execute each import statement, also those in functions, and resolve attributes of resift's modules."""
    nodes = list(ast.walk(ast.parse(source)))
    namespace = {}
    for node in nodes:
        if get_imported_package(node) not in {None, *PEER_PACKAGES}:
            exec(ast.unparse(node), namespace)
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = namespace.get(node.value.id)
            if inspect.ismodule(module) and module.__name__.startswith("resift"):
                getattr(module, node.attr)


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("*.py")), ids=lambda path: path.stem)
def test_benchmark_imports_resolve(path, monkeypatch, skip_or_fail):
    monkeypatch.syspath_prepend(BENCHMARKS)
    source = path.read_text(encoding="utf-8")
    if "from datasets import" in source and not find_spec("datasets"):
        skip_or_fail("datasets, of the dev dependency group, is not installed")
    check_imports(source)
    if PEER_PACKAGES.isdisjoint(map(get_imported_package, ast.parse(source).body)):
        runpy.run_path(str(path))


@pytest.mark.parametrize(
    "source", ["def main():\n    from resift.errors import stale_name", "import resift\nresift.stale_name()"]
)
def test_stale_name_is_detected(source):
    with pytest.raises((ImportError, AttributeError), match="stale_name"):
        check_imports(source)


def test_finalists_are_the_fastest_settings_within_the_error_limit(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from family_survey import SurveyResult, select_finalists

    results = {
        "slow": SurveyResult(cpu_seconds=4.0, relative_error=0.0, pair_count=10),
        "second": SurveyResult(cpu_seconds=2.2, relative_error=0.0, pair_count=10),
        "inaccurate": SurveyResult(cpu_seconds=1.0, relative_error=0.11, pair_count=100),
        "unsupported": None,
        "first": SurveyResult(cpu_seconds=2.0, relative_error=0.09, pair_count=100),
    }
    assert select_finalists(results) == ["first", "second"]


def test_logit_error_is_relative_to_the_whole_reference(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from workload import compute_logit_errors

    reference = {"scored": np.array([2.0, 2.0]), "unscored": np.array([-2.0, -2.0])}
    assert compute_logit_errors({"scored": np.array([2.25, 1.25])}, reference) == (0.5, 0.25)
