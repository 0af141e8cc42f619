"""docs/reference.md is what its generator prints for the current code."""

import re
import runpy
from pathlib import Path

import pytest
from typer.main import get_command

import resift
from resift.cli.app import app

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))["render_reference"]()


def test_stored_reference_is_current(reference):
    assert (DOCS_DIRECTORY / "reference.md").read_text(encoding="utf-8") == reference, "Run `make reference`."


def test_reference_lists_every_export_and_flag(reference):
    sections = dict(re.findall(r"^### (.*?)$(.*?)(?=^##|\Z)", reference, re.MULTILINE | re.DOTALL))
    assert set(resift.__all__) <= sections.keys()
    for name, command in get_command(app).commands.items():
        flags = {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}
        assert flags <= set(re.findall(r"`(-[\w-]+)`", sections[f"resift {name}"]))
