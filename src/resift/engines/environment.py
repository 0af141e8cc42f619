"""Importing a library without a lasting change to the user's environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def restore_variable(name: str) -> Iterator[None]:
    """After the block, the environment variable `name` has its previous value, or is unset again."""
    previous_value = os.environ.get(name)
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous_value
