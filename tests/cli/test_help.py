"""`--help` and its examples, and completion in a real bash."""

import os
import re
import shlex
import subprocess
import sysconfig

import pytest
from typer.exceptions import TyperException
from typer.main import get_command
from typer.testing import CliRunner

from resift.cli.app import app
from resift.version import __version__

COMMANDS = get_command(app).commands

SLOW_IMPORTS = {
    "torch",
    "transformers",
    "openvino",
    "scipy",
    "tantivy",
    "matplotlib",
    "huggingface_hub",
    "fastapi",
    "numpy",
}

# What bash does on a Tab: it calls the function that is registered for the command.
COMPLETION_SCRIPT = """
source ~/.bashrc
COMP_WORDS=("$@")
COMP_CWORD=$(($# - 1))
$(complete -p resift | sed -E 's/.*-F ([^ ]+).*/\\1/') resift
printf '%s\\n' "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_examples_that_parse(name):
    result = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"})
    assert result.exit_code == 0
    examples = re.findall(r"^ *\$ (.*?) *$", re.sub(r"\x1b\[[\d;]*m", "", result.output), re.MULTILINE)
    assert examples and examples == re.findall(r"\$ (.*)", COMMANDS[name].epilog), "Is one too long?"
    for example in examples:
        program, command, *args = shlex.split(example.partition(" < ")[0])
        assert (program, command) == ("resift", name)
        COMMANDS[name].make_context(name, args)


@pytest.fixture(scope="module")
def complete_line(tmp_path_factory):
    """Installs completion in an empty home. Returns a function for the completions and the imports."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = os.environ | {"HOME": str(tmp_path_factory.mktemp("home")), "PATH": path}

    def run_bash(*args, **variables):
        return subprocess.run(
            ["bash", "-c", *args], env=env | variables, capture_output=True, text=True, check=True
        )

    run_bash("resift --install-completion && true")  # Without &&, bash would exec it, and hide the shell.

    def get_completions(line):
        process = run_bash(COMPLETION_SCRIPT, "bash", *line.split(" "), PYTHONPROFILEIMPORTTIME="1")
        return process.stdout.split(), set(re.findall(r"\| +([a-z]\w*)", process.stderr))

    return get_completions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("resift ", list(COMMANDS)),
        ("resift re", ["rerank", "retrieve"]),
        ("resift run data --fu", ["--fuse", "--fuse-weight"]),
        ("resift train --num-", ["--num-queries", "--num-positives", "--num-negatives"]),
        ("resift train --loss p", ["pointwise", "pairwise"]),
    ],
)
def test_bash_completes_without_slow_imports(complete_line, line, expected):
    completions, imported = complete_line(line)
    assert completions == expected
    assert "typer" in imported and not imported & SLOW_IMPORTS


def test_the_version(cli):
    assert cli("--version").stdout == f"resift {__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_repeated_single_value_option_is_refused(name):
    for option in COMMANDS[name].params:
        if option.param_type_name == "option" and not (option.is_flag or option.multiple):
            with pytest.raises(TyperException, match=f"{option.opts[-1]}.* given 2 times"):
                COMMANDS[name].make_context(name, [option.opts[0], "1", option.opts[-1], "2"])


def test_repeatable_options_and_values_that_look_like_options_are_accepted():
    context = COMMANDS["run"].make_context(
        "run", ["data", "-o", "--output", "-m", "AP", "-m", "RR", "--json", "--json"]
    )
    assert ("AP", "RR") in [
        tuple(value) for value in context.params.values() if isinstance(value, list | tuple)
    ]
