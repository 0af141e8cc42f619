import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("with_*.py"))


@pytest.mark.usefixtures("minilm")
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_the_relevant_passage_is_ranked_first(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[0].endswith(" Steep green tea for two minutes.")
