"""The quantized weights of large models, cached on disk: reading them is far faster than quantizing."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from resift.cache import get_cache_directory, get_cache_home, list_entries, mark_entry_used
from resift.engines.base import EngineConfig
from resift.engines.native.codegen.compiler import describe_toolchain
from resift.engines.native.kernels.linear import Quantize, make_layouts
from resift.engines.native.memory import allocate_words
from resift.engines.native.store import LinearKey, PackedLinear, WeightStore
from resift.engines.native.weights import list_packed_sizes
from resift.fileio import atomic_write
from resift.hashing import stable_hash

MIN_CACHED_BYTES = 20_000_000
MAX_ENTRY_COUNT = 4
_KIND = "weights"


@contextmanager
def cache_linear_layers(store: WeightStore, config: EngineConfig) -> Iterator[None]:
    """Fill `store.linear_layers` from the cache. If it has none, cache those that the block adds."""
    digest = hashlib.sha256(b"".join(rows.tobytes() for rows in config.statistics.values())).hexdigest()
    key = stable_hash(
        describe_toolchain(), repr(store.target), store.checkpoint.weights_key, repr(config), digest
    )
    path = get_cache_home() / _KIND / f"{key}.npz"
    with suppress(Exception):  # Absent, or damaged in any of the ways that zip, numpy and JSON can report.
        store.linear_layers.update(_read_layers(path, store, config))
        mark_entry_used(path)
    is_cached = bool(store.linear_layers)
    yield
    size = sum(array.nbytes for layer in store.linear_layers.values() for array in layer.weights)
    if not is_cached and size >= MIN_CACHED_BYTES:
        with suppress(OSError):  # A full disk costs only the next start's time.
            directory = get_cache_directory(_KIND)
            for entry in sorted(list_entries(_KIND), key=lambda entry: -entry.last_use)[
                MAX_ENTRY_COUNT - 1 :
            ]:
                entry.try_remove()
            if directory == path.parent:  # No later start would read a temporary directory.
                _write_layers(path, store.linear_layers)


def _write_layers(path: Path, layers: dict[LinearKey, PackedLinear]) -> None:
    header = json.dumps(
        [
            (*key, layer.quantize.rotated, layer.input_size, layer.output_sizes)
            for key, layer in layers.items()
        ]
    )
    arrays = [array for layer in layers.values() for array in (*layer.quantize_operands, *layer.weights)]
    with atomic_write(path) as draft:
        np.savez(draft, np.frombuffer(header.encode(), np.uint8), *arrays)


def _read_layers(path: Path, store: WeightStore, config: EngineConfig) -> dict[LinearKey, PackedLinear]:
    """Each array is allocated at the size that its kernel reads, whatever the file holds."""
    layers = {}
    with np.load(path) as stored:
        arrays = iter(stored.values())
        for names, data_types, rotated, input_size, output_sizes in json.loads(next(arrays).tobytes()):
            layouts = make_layouts(input_size, data_types, store.target, config.short_sums)
            sizes = [max(layout.padded_size for layout in layouts)] * 2
            sizes += [sum(list_packed_sizes(size, layouts, store.target)) for size in output_sizes]
            buffers = list(map(allocate_words, sizes, strict=True))
            for buffer in buffers:
                buffer[...] = next(arrays)
            layers[tuple(names), tuple(data_types)] = PackedLinear(
                Quantize(layouts, rotated), buffers[:2], buffers[2:], output_sizes
            )
    return layers
