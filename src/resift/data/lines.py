"""Opening and decoding text files, which may be gzipped or standard input."""

import gzip
import io
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from resift.errors import ResiftError
from resift.fileio import atomic_write

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@contextmanager
def open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a file, a `.gz` file or `-` (standard input)."""
    if path == "-":
        yield sys.stdin.buffer
        return
    if not Path(path).is_file() and not Path(path).is_fifo():
        raise ResiftError(f"{path} is not a file. Check the path.")
    try:
        with gzip.open(path) if str(path).lower().endswith(".gz") else Path(path).open("rb") as file:
            yield cast("IO[bytes]", file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ResiftError(
            f"{path} is not a complete gzip file ({error}). Download or compress it again."
        ) from None


@contextmanager
def open_text_output(path: Path) -> Iterator[IO[str]]:
    """Write a UTF-8 file atomically, gzipped if its name ends in `.gz`."""
    opener = gzip.open if path.name.lower().endswith(".gz") else open
    with (
        atomic_write(path) as temporary_path,
        opener(temporary_path, "wt", encoding="utf-8") as file,
    ):
        yield file


def get_suffix(path: str | Path) -> str:
    """The suffix that indicates the format: `.csv` for `a.CSV.gz`."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def read_all_lines(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """Every line, with its ending: LF, CRLF or CR. U+0085 and U+2028 are text.

    JSON and `.trec` files are UTF-8 whatever `encoding` is.
    """
    is_utf8_only = get_suffix(path) in (*JSON_SUFFIXES, ".trec")
    encoding = "utf-8" if is_utf8_only else encoding
    remedy = "Save the file as UTF-8" + (
        "." if is_utf8_only else ", or use --encoding, such as cp1252 or utf-16."
    )
    line_count = 0
    with open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, newline="")
        try:
            for line_count, line in enumerate(text, 1):
                # UTF-16 without a byte order mark decodes as UTF-8 without an error.
                if line_count == 1 and "\0" in line[:4]:
                    raise ResiftError(f"{path}, line 1: {line[:8]!r} is not {encoding} text. {remedy}")
                yield line if line_count > 1 else line.removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            line_number = line_count + 1 + error.object.count(b"\n", 0, error.start)
            raise ResiftError(
                f"{path}, line {line_number}: {error.object[error.start : error.end]!r} is not "
                f"{encoding} text. {remedy}"
            ) from None
        finally:
            if not file.closed:
                text.detach()  # Standard input stays open.


def read_numbered_lines(path: str | Path) -> Generator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1, without their endings."""
    for number, line in enumerate(read_all_lines(path), 1):
        if line and not line.isspace():
            yield number, line.rstrip("\r\n")


def find_location(word: str, path: Path | None) -> str | None:
    """For a message: "FILE, line N" of the first line that has `word` as a field."""
    with suppress(ResiftError):  # The file may be in another encoding.
        for number, line in read_numbered_lines(path) if path and path.is_file() else ():
            if word in line.split():
                return f"{path}, line {number}"
    return None
