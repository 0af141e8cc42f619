"""A value for each query in a temporary file, so that memory does not grow with the candidates."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from resift.fileio import report_storage_limits

MAX_MEMORY_BYTES = 1 << 20
"""A smaller store creates no file."""


class QueryStore[V](MutableMapping[str, V]):
    """Ordered like a dict, and pickled as one. Reading gives a copy, so assign a value to change it."""

    def __init__(self, items: Iterable[tuple[str, V]] = ()) -> None:
        # The file has no name, so no other process can read or change it, and a kill leaves nothing.
        self._file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, _discard_file, self._file)
        self._lock = threading.Lock()
        self._ranges: dict[str, tuple[int, int]] = {}
        self._size = 0
        self.update(items)

    def __setitem__(self, key: str, value: V) -> None:
        content = pickle.dumps(value)
        with self._lock, report_storage_limits(Path(tempfile.gettempdir())):
            self._file.seek(self._size)
            self._file.write(content)
            self._file.flush()
            self._ranges[key] = self._size, len(content)
            self._size += len(content)

    def __getitem__(self, key: str) -> V:
        offset, size = self._ranges[key]
        with self._lock:
            self._file.seek(offset)
            value: V = pickle.loads(self._file.read(size))
        return value

    def __delitem__(self, key: str) -> None:
        del self._ranges[key]

    def __contains__(self, key: object) -> bool:
        return key in self._ranges

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


def _discard_file(file: IO[bytes]) -> None:
    with suppress(OSError):  # After a failed write, closing would try it again.
        file.close()


def select_queries[V](table: Mapping[str, V], query_ids: Iterable[str]) -> Mapping[str, V]:
    """The entries of `query_ids` that exist, in their order. It is a `QueryStore` if `table` is."""
    items = ((query_id, table[query_id]) for query_id in query_ids if query_id in table)
    return QueryStore(items) if isinstance(table, QueryStore) else dict(items)
