"""The errors that a user can act on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class ResiftError(ValueError):
    """Invalid input. The message names the parameter or file, the value and the remedy."""


@contextmanager
def require_extra(extra: str, purpose: str) -> Iterator[None]:
    """Convert a failed import in the block to a `ResiftError` that gives the install command for `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ResiftError(
            f"{purpose} needs the {extra} extra ({error.name} is missing). "
            f'Run: {sys.executable} -m pip install "resift[{extra}]"'
        ) from error
