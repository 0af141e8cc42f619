"""The texts of a run's candidates in a temporary database."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Set

from resift.data.collection import Collection
from resift.data.passages import make_duplicate_error
from resift.errors import ResiftError

MAX_MEMORY_IDS = 200_000
"""A scan of the corpus tests each id against the required ones, which is faster in memory."""


class PassageStore:
    """Reading the corpus for each query could cost a full pass, and would detect a missing passage late."""

    def __init__(self, collection: Collection, passage_ids: Iterable[str]) -> None:
        # With an empty name, SQLite uses a private temporary file that is deleted even after a kill.
        self._database = database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        required_ids = _IdColumn(database, "required")
        try:
            database.execute("CREATE TABLE required (id BLOB PRIMARY KEY)")
            database.execute("CREATE TABLE passages (id BLOB PRIMARY KEY, text BLOB)")
            database.executemany(
                "INSERT OR IGNORE INTO required VALUES (?)", zip(map(_encode_text, passage_ids))
            )
            id_filter = set(required_ids) if len(required_ids) <= MAX_MEMORY_IDS else required_ids
            for key, text, location in collection.corpus.iterate_entries(id_filter):
                row = _encode_text(key), _encode_text(text)
                is_new = database.execute("INSERT OR IGNORE INTO passages VALUES (?, ?)", row).rowcount
                if not is_new and self.read_text(key) != text:
                    raise make_duplicate_error(location, key)
            database.commit()
        except sqlite3.OperationalError as error:
            raise ResiftError(
                f"Cannot write the passages to a temporary file ({error}). "
                "Set TMPDIR to a directory with free space."
            ) from None
        if len(stored_ids := _IdColumn(database, "passages")) < len(required_ids):
            collection.check_passages_found(required_ids, stored_ids)

    def read_text(self, key: str) -> str:
        [[content]] = self._database.execute("SELECT text FROM passages WHERE id = ?", [_encode_text(key)])
        return _decode_text(content)


class _IdColumn(Set[str]):
    """The ids of a table, in the order of their insertion."""

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        self._database = database
        self._table = table

    def __contains__(self, key: object) -> bool:
        rows = self._database.execute(f"SELECT 1 FROM {self._table} WHERE id = ?", [_encode_text(str(key))])
        return rows.fetchone() is not None

    def __iter__(self) -> Iterator[str]:
        rows = self._database.execute(f"SELECT id FROM {self._table} ORDER BY rowid")
        return (_decode_text(key) for [key] in rows)

    def __len__(self) -> int:
        return int(self._database.execute(f"SELECT count(*) FROM {self._table}").fetchone()[0])


def _encode_text(text: str) -> bytes:
    """SQLite's TEXT type rejects lone surrogates."""
    return text.encode(errors="surrogatepass")


def _decode_text(content: bytes) -> str:
    return content.decode(errors="surrogatepass")
