import json
import sys

import pytest
from typer.testing import CliRunner

from resift.cli.app import app


def test_re_ranking_ranks_a_relevant_passage_first(run_command, minilm):
    pytest.importorskip("ir_measures")
    result = json.loads(run_command("demo", "--json", "--model", minilm, "--precision", "fp32").stdout)
    assert result["means"]["re-ranked"]["nDCG@10"] > result["means"]["first stage"]["nDCG@10"] + 0.1
    assert [(item["before"][0]["answers"], item["after"][0]["answers"]) for item in result["examples"]] == [
        (False, True)
    ] * 2


@pytest.mark.parametrize("has_ir_measures", [True, False])
def test_the_demo_runs_with_or_without_ir_measures(tiny_model, monkeypatch, has_ir_measures):
    if has_ir_measures:
        pytest.importorskip("ir_measures")
    else:
        monkeypatch.setitem(sys.modules, "ir_measures", None)
    result = CliRunner().invoke(app, ["demo", "--model", str(tiny_model), "--precision", "fp32"])
    assert (result.exit_code, "Re-ranked" in result.stdout, "nDCG@10" in result.stdout) == (
        0,
        True,
        has_ir_measures,
    )
