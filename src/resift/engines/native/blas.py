"""Running numpy's matrix products on one thread."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from resift.engines.environment import restore_variable

_lock = threading.RLock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """BLAS threads spin between products, so on a busy CPU many small ones take minutes, not seconds.

    The limit applies to the whole process. The lock makes each caller restore the user's own setting.
    """
    with _lock, _get_controller().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _get_controller() -> Any:
    with restore_variable("KMP_DUPLICATE_LIB_OK"):  # The import sets it.
        from threadpoolctl import ThreadpoolController
    return ThreadpoolController()
