"""What can name a table: a file, a workbook's sheet, a set of shards, or an object in memory."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from resift.errors import ResiftError

PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
COLUMNAR_SUFFIXES = (*PARQUET_SUFFIXES, *ARROW_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_PARQUET_MAGIC = b"PAR1"
_SHEET_PATH = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, WORKBOOK_SUFFIXES))}))#(.+)", re.IGNORECASE)
# A shard number, part of a UUID, a filler word or a codec.
_SHARD_TOKEN = re.compile(r"\d+|[\da-f]*\d[\da-f]*|[a-f]{4}|of|(part|shard|chunk)\d*|snappy|zstd|gz|gzip|lz4")


class Frame(Protocol):
    """A pandas or polars frame, a pyarrow table or a `datasets.Dataset`."""

    @property
    def shape(self) -> Any: ...


TableData = Frame | Iterable[Mapping[str, Any]] | Mapping[Any, Any]
"""A table in memory."""


@dataclass(frozen=True)
class Shards:
    """Parquet or Arrow files that form one table. Subdirectories of `root` named KEY=VALUE add columns."""

    root: Path
    files: tuple[Path, ...]

    @property
    def name(self) -> str:
        return self.files[0].name

    def __str__(self) -> str:
        return str(self.files[0]) + (f" and {len(self.files) - 1} more files" if self.files[1:] else "")


def split_sheet_path(path: str | Path) -> tuple[Path, str | None]:
    """The file and the sheet name of `book.xlsx#Sheet1`. Any other path has no sheet name."""
    match = _SHEET_PATH.fullmatch(str(path))
    return (Path(match[1]), match[2]) if match and not Path(path).exists() else (Path(path), None)


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def is_columnar_file(path: Path) -> bool:
    """Whether the file is Parquet or Arrow. Parquet is also saved under names such as `a.parquet.gzip`."""
    if path.suffix.lower() in COLUMNAR_SUFFIXES:
        return True
    if not path.is_file() or path.stat().st_size < 3 * len(_PARQUET_MAGIC):
        return False
    with path.open("rb") as file:
        start = file.read(len(_PARQUET_MAGIC))
        file.seek(-len(_PARQUET_MAGIC), os.SEEK_END)
        return start == file.read() == _PARQUET_MAGIC


def is_hidden(path: Path, root: Path) -> bool:
    """Whether a name below `root` is that of a checksum, a lock file or a writer's unfinished output."""
    return any(part.startswith((".", "~$", "_temporary")) for part in path.relative_to(root).parts)


def list_columnar_files(directory: Path) -> list[Path]:
    """The Parquet and Arrow files under `directory`, except the caches that `datasets` writes there."""
    return sort_shards(
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in COLUMNAR_SUFFIXES
        and file.is_file()
        and not is_hidden(file, directory)
        and not file.name.startswith("cache-")
    )


def sort_shards(files: Iterable[Path]) -> list[Path]:
    """`part.2` precedes `part.10`."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda match: match[0].zfill(20), str(file)))


def get_table_name(file: Path) -> str:
    """The name that a table's shards share: `train` for `train-00000-of-00002.parquet`. It may be empty."""
    tokens = re.split(r"[._-]", file.stem.lower())
    return ".".join(token for token in tokens if token and not _SHARD_TOKEN.fullmatch(token))


def make_shards(root: Path, files: Iterable[Path]) -> Shards:
    """Raises `ResiftError` unless the files are all the shards of one name."""
    shards = Shards(root, tuple(sort_shards(files)))
    if (root / "_delta_log").is_dir():
        raise ResiftError(
            f"{root} is a Delta table, whose files may contain deleted rows. Export it as Parquet."
        )

    def identify_table(file: Path) -> list[str]:
        return [
            *(part for part in file.parent.relative_to(root).parts if "=" not in part),
            get_table_name(file),
        ]

    for file in shards.files:
        if identify_table(file) != identify_table(shards.files[0]):
            raise ResiftError(
                f"{shards.files[0]} and {file} are not shards of one name. Pass one file, or move one away."
            )
    check_shard_count(shards.files)
    return shards


def check_shard_count(files: Iterable[Path]) -> None:
    """A name such as `train-00000-of-00003` states how many shards its directory must contain."""
    groups: dict[tuple[Path, str, int], list[Path]] = {}
    for file in files:
        if match := re.match(r"(.*?)\d+-of-(\d+)", file.name):
            groups.setdefault((file.parent, match[1], int(match[2])), []).append(file)
    for (_, _, expected_count), group in groups.items():
        if len(group) != expected_count:
            raise ResiftError(
                f"{group[0]} is one of {expected_count} shards, but its directory has {len(group)}. "
                "Copy the others there or, to read only these, remove -of-N from their names."
            )
