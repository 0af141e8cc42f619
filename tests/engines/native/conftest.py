import ctypes
import mmap
from dataclasses import replace

import numpy as np
import pytest

from resift.engines.native import memory, weights
from resift.engines.native.codegen.compiler import find_host_target
from resift.engines.native.codegen.targets import TARGETS


@pytest.fixture(params=["host", *(target.name for target in TARGETS)])
def target(request):
    """This CPU's own instructions, and then every target's kernels in their portable lowering."""
    if request.param == "host":
        return find_host_target() or pytest.skip("This CPU has no native target.")
    return next(replace(target, portable=True) for target in TARGETS if target.name == request.param)


@pytest.fixture(params=["before", "after"])
def allocate_guarded(request, monkeypatch):
    """Puts a page that cannot be accessed right before, or right after, every buffer of the engine."""

    def allocate_words(word_count):
        size = 4 * word_count
        usable_size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, usable_size + 2 * mmap.PAGESIZE), np.uint8)
        for offset in (0, mmap.PAGESIZE + usable_size):
            address = ctypes.c_void_p(pages.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
        start = mmap.PAGESIZE + (usable_size - size if request.param == "after" else 0)
        words = pages[start : start + size].view(np.float32)
        words[:] = np.nan  # A result that depends on unwritten memory then fails its comparison.
        return words

    monkeypatch.setattr(memory, "allocate_words", allocate_words)
    monkeypatch.setattr(weights, "allocate_words", allocate_words)
    return allocate_words
