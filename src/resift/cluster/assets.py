"""Files that many tasks need, and that a worker receives once and stores privately for one job."""

import atexit
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from resift.cache import create_temporary_entry
from resift.fileio import report_storage_limits

type AssetFiles = dict[str, bytes]
"""The content of each file, by its relative path."""


class WorkerAsset[T]:
    """`value` in the driver's process. On a worker, `unpack` of a directory with the files of `pack`."""

    is_remote = False

    def __init__(self, value: T, pack: Callable[[], AssetFiles], unpack: Callable[[Path], T]) -> None:
        self.key = uuid.uuid4().hex
        self._value = value
        self._pack = pack
        self._unpack = unpack

    @cached_property
    def files(self) -> AssetFiles:
        return self._pack()

    def load(self) -> T:
        return self._unpack(stored_assets[self.key].directory) if self.is_remote else self._value

    def __getstate__(self) -> dict[str, Any]:
        return {"is_remote": True, "key": self.key, "_unpack": self._unpack}


@dataclass(frozen=True)
class StoredAsset:
    directory: Path
    cleanup: ExitStack
    loaded: dict[Any, Any] = field(default_factory=dict)
    """Objects built from the files, which are released with them."""


stored_assets: dict[str, StoredAsset] = {}
"""The assets that this worker process holds, by key."""


def store_asset(key: str, files: AssetFiles) -> None:
    if key in stored_assets:
        return
    with ExitStack() as cleanup:
        directory = cleanup.enter_context(create_temporary_entry("assets"))
        with report_storage_limits(directory):
            for name, content in files.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(content)
        stored_assets[key] = StoredAsset(directory, cleanup.pop_all())
    atexit.register(release_asset, key)


def release_asset(key: str) -> None:
    if asset := stored_assets.pop(key, None):
        asset.cleanup.close()
