"""Progress bars and the `resift` logger. Both write to stderr."""

import logging
from collections.abc import Iterable, Iterator

lazy from rich import get_console, progress
lazy from rich.console import Console

log = logging.getLogger("resift")


def track_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items under a progress bar, which shows only on a terminal or in a notebook."""
    console = Console(stderr=True)
    is_visible = console.is_terminal or get_console().is_jupyter
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, console=console, transient=True, disable=not is_visible) as bar:
        yield from bar.track(items, total=total, description=description)
