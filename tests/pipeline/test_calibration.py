import pytest

from resift import ResiftError, calibrate


def test_copies_of_a_query_count_once(tmp_path):
    texts = [f"{word} {number}" for number in range(10) for word in ("caf\u00e9", "CAFE\u0301")]
    rows = [f"{text},{passage}\n" for text in texts for passage in ("kite,1", "tea,2")]
    (tmp_path / "a.csv").write_text("".join(["query,passage,rank\n", *rows]), encoding="utf-8")
    with pytest.raises(ResiftError, match="Only 10 test queries"):
        calibrate(tmp_path / "a.csv", model=tmp_path / "no-model")
