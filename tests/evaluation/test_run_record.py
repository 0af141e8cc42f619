"""What `compare` takes from the record beside a run."""

import json
from pathlib import Path

import pytest

from resift import ResiftError, compare, evaluate
from resift.data.trec import write_run
from resift.reporting.comparison import render_comparison

pytest.importorskip("ir_measures")

STORED_RECORD = Path(__file__).parents[1] / "formats/0.1.0/run.trec.json"
QRELS = {f"q{index}": {"answer": 1} for index in range(12)}


def save_run(path, answer_rank, record_changes=None, **model_settings):
    """Writes a run with the answer at one rank for every query, and a record as 0.1.0 wrote it."""
    hits = {f"x{rank}": -rank for rank in range(1, answer_rank)} | {"answer": -answer_rank}
    write_run(dict.fromkeys(QRELS, hits), path)
    record = json.loads(STORED_RECORD.read_bytes()) | (record_changes or {})
    record["settings"]["model"] |= model_settings
    Path(f"{path}.json").write_text(json.dumps(record))
    return path


@pytest.mark.parametrize(
    ("answer_rank", "model_settings", "expected"),
    [
        (6, {"precision": "int8", "fingerprint": "other"}, "better"),
        (6, {"precision": "bf16", "fingerprint": "other"}, "no verdict (bf16 vs int8)"),
        (8, {"precision": "bf16", "fingerprint": "other"}, "no verdict (bf16 vs int8)"),
        (1, {"precision": "bf16", "fingerprint": "other"}, "better"),
        (20, {"precision": "bf16", "fingerprint": "other"}, "worse"),
        (2, {"precision": "bf16", "fingerprint": "other", "error_share": 0.5}, "no verdict (bf16 vs int8)"),
        (1, {"precision": "bf16", "model": "a copy"}, "no verdict (bf16 vs int8)"),
    ],
)
def test_a_precision_gap_is_not_a_gain(tmp_path, answer_rank, model_settings, expected):
    """RR goes from 1/7 to 1/6 (+0.024), 1/8 (-0.018), 1, 1/20 or 1/2."""
    runs = [
        save_run(tmp_path / "a", 7, precision="int8"),
        save_run(tmp_path / "b", answer_rank, **model_settings),
    ]
    comparison = compare(QRELS, runs, "RR")
    has_verdict = expected in ("better", "worse")
    assert comparison.to_dict()["differences"][0]["significant"] == has_verdict
    assert f"  {expected}\n" in render_comparison(comparison)
    assert ("--precision" in render_comparison(comparison)) != has_verdict


def test_a_record_without_query_ids_marks_every_query_as_seen(tmp_path):
    path = save_run(tmp_path / "a", 2, {"seen": True})
    with pytest.raises(ResiftError, match="--include-seen"):
        evaluate(QRELS, path)
    assert evaluate(QRELS, path, "RR", include_seen=True).means == {"RR": 0.5}


@pytest.mark.parametrize(
    ("changes", "message"), [({"version": 2}, "Upgrade resift"), ({"seen_queries": 3}, "is damaged")]
)
def test_an_unreadable_record_is_an_error(tmp_path, changes, message):
    with pytest.raises(ResiftError, match=message):
        evaluate(QRELS, save_run(tmp_path / "a", 1, changes))


def test_the_json_file_of_another_tool_is_ignored(tmp_path):
    path = save_run(tmp_path / "a", 1)
    (tmp_path / "a.json").write_text('{"seen": true}')
    assert evaluate(QRELS, path, "RR").means == {"RR": 1}
