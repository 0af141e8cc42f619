import gzip

import pytest

from resift import ResiftError
from resift.data.lines import read_numbered_lines


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_unicode_line_separators_are_text(write_files, name):
    directory = write_files({name: "\ufeffone\x85two\u2028three\r\n\r\n \nlast"})
    assert list(read_numbered_lines(directory / name)) == [(1, "one\x85two\u2028three"), (4, "last")]


@pytest.mark.parametrize(
    ("content", "line"),
    [("tea\ncafé".encode("cp1252"), 2), ("tea".encode("utf-16"), 1), ("tea".encode("utf-16-le"), 1)],
)
def test_wrong_encoding_is_rejected(write_files, content, line):
    with pytest.raises(ResiftError, match=rf"a.txt, line {line}: .* --encoding"):
        list(read_numbered_lines(write_files({"a.txt": content}) / "a.txt"))


def test_carriage_returns_end_lines(write_files):
    assert list(read_numbered_lines(write_files({"a.txt": "one\rtwo\r"}) / "a.txt")) == [
        (1, "one"),
        (2, "two"),
    ]


def test_decoding_error_names_its_line_in_a_long_file(write_files):
    with pytest.raises(ResiftError, match="line 5001:"):
        list(read_numbered_lines(write_files({"a.txt": b"green tea\r\n" * 5000 + b"caf\xe9\r\n"}) / "a.txt"))


def test_truncated_gzip_file_is_rejected(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"tea\n" * 99)[:-9])
    with pytest.raises(ResiftError, match="not a complete gzip file"):
        list(read_numbered_lines(tmp_path / "a.gz"))
