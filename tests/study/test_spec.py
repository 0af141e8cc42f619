from pathlib import Path

import pytest

from resift import ResiftError
from resift.study.spec import read_spec

ARM = '[[arms]]\nname = "a"\n'


def test_a_spec_extends_a_preset_and_resolves_paths_against_its_directory(tmp_path):
    (tmp_path / "local").mkdir()
    text = '\ufeffextends = "length"\r\ndata = "local"\r\n[options]\r\nepochs = 1\r\nmodel = "owner/name"\r\n'
    (tmp_path / "spec.toml").write_bytes(text.encode())
    spec = read_spec(tmp_path / "spec.toml")
    assert (spec.data, spec.options.model) == (str(tmp_path / "local"), "owner/name")
    assert (spec.options.epochs, spec.options.long) == (1, "truncate")
    assert [arm.max_length for arm in spec.arms] == [64, 128, 256, 384]
    assert read_spec(tmp_path / "spec.toml", "other", "start").options.model == "start"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"seed = [1]\n{ARM}", "Did you mean seeds"),
        (f"{ARM}max_lenght = 64", r"arms\.1\.max_lenght is unknown. Did you mean max_length"),
        (f"epochs = 1\n{ARM}", r"belongs under \[options\]"),
        (f'{ARM}precision = "bf16"', "precision applies to the whole study"),
        (f'precision = "fp16"\n{ARM}', "'bf16' or 'int8'"),
        (f'{ARM}epochs = "two"', r"arms\.1\.epochs is 'two'"),
        (ARM * 2, "the arm 'a' occurs 2 times"),
        (f"seeds = [1, 1]\n{ARM}", "the seed 1 occurs 2 times"),
        (f"version = 2\n{ARM}", "version is 2"),
        ("title = 'x'", "arms: Field required"),
        ("arms = [", "not valid TOML"),
        ('extends = "lenght"', "neither a file nor a preset"),
        ('extends = "spec.toml"', "extends itself"),
    ],
)
def test_an_invalid_spec_raises_an_error_that_names_the_key(tmp_path, text, message):
    (tmp_path / "spec.toml").write_text(text)
    with pytest.raises(ResiftError, match=message):
        read_spec(tmp_path / "spec.toml")


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "studies").rglob("*.toml")), ids=lambda path: path.stem
)
def test_the_specs_in_the_repository_are_valid(path):
    assert len(read_spec(path).arms) > 1
