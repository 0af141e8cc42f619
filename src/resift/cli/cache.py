"""`resift cache`."""

import json
from typing import Annotated

from typer import Option

from resift.cache import CACHE_KINDS, evict_expired_entries, get_cache_home, list_entries
from resift.cli import flags
from resift.progress import log
lazy from resift.cascade.store import migrate_cached_cascades
lazy from resift.reporting.tables import Table

EXAMPLES = ["resift cache", "resift cache --clear"]


def cache(
    clear: Annotated[
        bool, Option("--clear", help="Remove every entry that no running job has locked.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """List the cached indexes, documents, precision checks, kernels and worker files, or clear them."""
    evict_expired_entries()
    if clear:
        _clear_cache()
    home = get_cache_home()
    rows = [
        (kind, len(entries), sum(entry.compute_size() for entry in entries), str(home / kind))
        for kind in CACHE_KINDS
        if (entries := list_entries(kind))
    ]
    if as_json:
        kinds = [dict(zip(("kind", "entries", "bytes", "path"), row, strict=True)) for row in rows]
        print(json.dumps({"version": 1, "path": str(home), "kinds": kinds}, indent=2))
    elif rows:
        cells = [(kind, path, count, f"{size / 1e6:,.2f}") for kind, count, size, path in rows]
        print(Table(["Kind", "Path", "Entries", "Size (MB)"], cells, labels=2).render())
    else:
        print(f"The cache at {home} is empty.")


def _clear_cache() -> None:
    # 0.1.0 stored fitted cascades in the cache, and they cannot be rebuilt without the user's collection.
    migrate_cached_cascades()
    removed = [entry.try_remove() for kind in CACHE_KINDS for entry in list_entries(kind)]
    log.info("Entries removed: %d. Locked by a running job: %d.", sum(removed), removed.count(False))
