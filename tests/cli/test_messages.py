"""Names from a user's data in log messages and errors."""

import pytest


@pytest.mark.parametrize(
    ("rows", "expected_code"),
    [("kite,red kite,1,\x1b[2ja\n", 0), ("kite,red kite,1,\x1b[2ja\nowl,barn owl,1,b\n", 2)],
    ids=["log", "error"],
)
def test_a_split_name_is_not_a_terminal_escape(run_command, tmp_path, rows, expected_code):
    (tmp_path / "pairs.csv").write_text(f"query,passage,label,split\n{rows}")
    result = run_command("retrieve", "pairs.csv", "-o", "run.trec")
    assert result.returncode == expected_code
    assert "\\x1b[2ja" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
