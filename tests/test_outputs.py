import json
from dataclasses import replace

import pytest

from resift import ResiftError
from resift.outputs import OutputKind, check_output, claim_output, lock_output

NOTE = OutputKind("note", lambda path: json.loads(path.read_bytes())["tag"] == "ours")
MODEL = OutputKind(
    "model",
    lambda path: NOTE.verify(path / "note"),
    is_costly=True,
    is_directory=True,
    list_entries=lambda _: {"note"},
)
OWN_CONTENT = '{"tag": "ours"}'


def is_allowed(path, kind, **options):
    try:
        check_output(path, kind, **options)
    except ResiftError as error:
        assert str(path) in str(error)
        return False
    return True


def check_both_modes(path, kind, **options):
    """Whether the path may be written without and with `overwrite`."""
    return tuple(is_allowed(path, kind, overwrite=overwrite, **options) for overwrite in (False, True))


@pytest.mark.parametrize(
    ("content", "is_costly", "expected"),
    [
        (None, True, (True, True)),
        ("", True, (True, True)),
        (OWN_CONTENT, False, (True, True)),
        (OWN_CONTENT, True, (False, True)),
        ('{"tag": "theirs"}', False, (False, True)),
        ("[]", False, (False, True)),
        ("not JSON", False, (False, True)),
    ],
)
def test_file_overwrite_rules(tmp_path, content, is_costly, expected):
    if content is not None:
        (tmp_path / "out").write_text(content)
    assert check_both_modes(tmp_path / "out", replace(NOTE, is_costly=is_costly)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (True, True)),
        ({"note": OWN_CONTENT}, (False, True)),
        ({"note": OWN_CONTENT, "thesis.tex": "x"}, (False, False)),
        ({"thesis.tex": "x"}, (False, False)),
    ],
)
def test_directory_overwrite_rules(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert check_both_modes(tmp_path, MODEL) == expected


def test_input_is_never_replaced(tmp_path):
    (tmp_path / "data").mkdir()
    note = tmp_path / "data/note"
    note.write_text(OWN_CONTENT)
    (tmp_path / "alias").symlink_to(tmp_path / "data")
    assert check_both_modes(tmp_path / "alias/note", NOTE, inputs=[None, note]) == (False, False)
    assert check_both_modes(note.parent, MODEL, inputs=[note]) == (False, False)


def test_only_existing_output_is_replaced_in_input_directory(tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    (data / "note").write_text(OWN_CONTENT)
    (tmp_path / "corpus").write_text("text")
    (data / "corpus").symlink_to(tmp_path / "corpus")
    assert check_both_modes(data / "note", NOTE, inputs=[data]) == (True, True)
    assert check_both_modes(data / "corpus", NOTE, inputs=[data]) == (False, False)


def test_output_lock_is_exclusive_and_leaves_no_file(tmp_path):
    with claim_output(tmp_path / "out", NOTE):
        for _ in range(2):  # A refused attempt must not release the lock.
            with pytest.raises(ResiftError, match="Another process"), lock_output(tmp_path / "out"):
                pass
    with pytest.raises(KeyboardInterrupt), lock_output(tmp_path / "out"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
