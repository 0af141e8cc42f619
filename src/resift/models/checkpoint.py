"""A model directory: its settings, its weights, and the list of its files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from resift.errors import ResiftError
from resift.format_version import check_format_version
from resift.hashing import hash_file, stable_hash
from resift.inputs.sequences import FloatArray
from resift.models.layouts import convert_config, convert_weight_name
from resift.models.ops import AttentionConfig
from resift.models.pruned_shapes import add_padding, parse_pruned_shapes, remove_padding

FORMAT_VERSION = 1
"""The version of what training adds to a model: the key `resift` in config.json and the merger file."""
MERGER_FILE = "merger/model.safetensors"
TRAINING_RECORD_FILE = "training.json"
SETTINGS_SUFFIXES = (".json", ".txt", ".model", ".jinja")
"""The suffixes of a model's configuration and tokenizer files."""

_LEGACY_SUFFIXES = {"gamma": "weight", "beta": "bias"}
_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
_QUANTIZATION_TENSORS = ("weight_scale", "weight_zero_point", "weight_packed", "qweight", "SCB")
"""Prefixes of the last part of a tensor's name."""
_FINGERPRINT_FILES = (
    "config.json",
    "modules.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "config_sentence_transformers.json",
)
_PROVENANCE_KEYS = (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "resift",
    "sentence_transformers",
    "sbert_ce_default_activation_function",
)
"""Keys of config.json that do not change the logit of a token sequence."""


class IncompleteCheckpointError(ResiftError):
    """The weights, the head or the tokenizer is missing."""


class RowDifference(NamedTuple):
    """A [1, hidden] weight: row `rows[0]` of the tensor `source`, minus row `rows[1]` if there is one."""

    source: str
    rows: tuple[int, ...]


class _TensorLocation(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    first_row: int | None
    """For a part of a fused tensor, where it starts in that tensor."""


def save_tensors(tensors: Mapping[str, FloatArray], file: Path) -> None:
    """safetensors' own `save_file` would make a file that only its owner can read."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(save(dict(tensors), metadata={"format": "pt"}))


class CheckpointConfig:
    """The settings files of a checkpoint. They can be read before the weights are downloaded."""

    def __init__(self, directory: Path, name: str, revision: str | None = None) -> None:
        self.directory = directory
        self.name = name
        self.revision = revision
        self.config: Any = convert_config(self.read_json("config.json"))
        if not self.config:
            raise ResiftError(
                f"{directory} has no config.json. Pass the directory that the model was saved to."
            )
        self.training_config: dict[str, Any] = self.config.get("resift") or {}
        """The `max_length`, `long` and `merger` that resift trained it with."""
        check_format_version(self.training_config.get("version", 1), FORMAT_VERSION, name)
        self.modules: list[dict[str, Any]] = self.read_json("modules.json") or []

        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        self.weight_files = dict.fromkeys(sorted(set(shards)) or ["model.safetensors"], "")
        """Each weight file's relative path, and the prefix that its tensors' names get."""
        self.weight_files |= {
            Path(module["path"], "model.safetensors").as_posix(): module["path"] + "."
            for module in self.modules
            if module["type"].endswith((".Dense", ".LayerNorm"))
        }
        if self.training_config.get("merger"):
            self.weight_files[MERGER_FILE] = ""

    @property
    def is_converted(self) -> bool:
        """Whether the files have a layout that transformers reads only with the repository's code."""
        return "auto_map" not in self.config and "auto_map" in self.read_json("config.json")

    @property
    def location(self) -> str:
        """The hub name or the absolute directory: it opens this model from any working directory."""
        return self.name if self.revision else str(self.directory)

    @property
    def prompt(self) -> str:
        """The default prompt that sentence-transformers puts before each query."""
        settings = self.read_json("config_sentence_transformers.json")
        return (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""

    @property
    def module_configs(self) -> list[dict[str, Any]]:
        """The settings of each sentence-transformers module after the encoder."""
        return [self.read_json(f"{module['path']}/config.json") for module in self.modules[1:]]

    def read_json(self, file: str) -> Any:
        """Parse a JSON file, given relative to the directory. A missing file gives `{}`."""
        path = self.directory / file
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except ValueError as error:
            raise ResiftError(f"{path} is not valid JSON ({error}). Save or download it again.") from error

    def list_files(self, *, weights: bool = True) -> list[Path]:
        """The files that make up the model, relative to its directory, sorted.

        These are the settings, the tokenizer and, with `weights`, the weight files that are read. The
        training record and the artifacts (see `resift.models.artifacts`) are not among them.
        """
        directories = {Path(), Path("additional_chat_templates")}
        directories |= {Path(module["path"]) for module in self.modules}
        weight_files = set(map(Path, self.weight_files))
        for path in sorted(directories | weight_files):
            if path.is_absolute() or ".." in path.parts:
                raise ResiftError(f"{self.name} refers to {path}, outside its directory. Move it inside.")
        settings_files = {
            directory / file.name
            for directory in directories
            for file in (self.directory / directory).glob("*")
            if file.suffix in SETTINGS_SUFFIXES and file.name != TRAINING_RECORD_FILE and file.is_file()
        }
        return sorted(settings_files | weight_files if weights else settings_files)


class Checkpoint(CheckpointConfig):
    """Tensors by their names in transformers, after the subdirectory of a sentence-transformers module."""

    def __init__(self, directory: Path, name: str, revision: str | None = None) -> None:
        super().__init__(directory, name, revision)
        self._tensor_locations: dict[str, _TensorLocation] = {}
        self.row_differences: dict[str, RowDifference] = {}
        """Weights that are derived from stored ones, by name. They are read like any other."""
        self._file_stats: dict[Path, tuple[int, int]] = {}
        for relative_path, prefix in self.weight_files.items():
            file = directory / relative_path
            with self._open_weight_file(file) as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    self._check_unquantized(key, tensors.get_slice(key).get_dtype())
                    self._add_tensor(file, prefix, key, tuple(tensors.get_slice(key).get_shape()))
            self._file_stats[file] = _get_mtime_and_size(file)
        shapes = {key: location.shape for key, location in self._tensor_locations.items()}
        self.pruned_shapes = parse_pruned_shapes(self.config, shapes, name)

    def __contains__(self, name: str) -> bool:
        return name in self._tensor_locations or name in self.row_differences

    def __getitem__(self, name: str) -> FloatArray:
        """One tensor, read from disk as float32."""
        return np.asarray(self.read_stored(name), np.float32)

    def get_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Of the stored tensors, by name."""
        return {name: self.get_shape(name) for name in self._tensor_locations}

    def get_shape(self, name: str) -> tuple[int, ...]:
        if difference := self.row_differences.get(name):
            return 1, *self.get_shape(difference.source)[1:]
        return self.pruned_shapes.get(name) or self._get_location(name).shape

    def read_stored(self, name: str, rows: slice | None = None) -> NDArray[Any]:
        """A tensor, or only its `rows`, in the dtype of the file. bfloat16 is that of `ml_dtypes`.

        The result is a copy: a memory map would change, or crash the process, if the file were overwritten.
        """
        if difference := self.row_differences.get(name):
            first, *others = (
                self.read_stored(difference.source, slice(row, row + 1)).astype(np.float32)
                for row in difference.rows
            )
            return first - sum(others)
        file, key, shape, first_row = self._get_location(name)
        if first_row is not None:
            start, stop, _ = (rows or slice(None)).indices(shape[0])
            rows = slice(first_row + start, first_row + stop)
        # Some graphs are built on first use, and must not mix the weights of two models.
        if not file.is_file() or _get_mtime_and_size(file) != self._file_stats[file]:
            raise ResiftError(f"{file} has changed or gone since the model was loaded. Load it again.")
        with self._open_weight_file(file) as tensors:
            if tensors.get_slice(key).get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401  It registers bfloat16 with numpy.
            if pruned_shape := self.pruned_shapes.get(name):
                return remove_padding(tensors.get_tensor(key), pruned_shape, name, self.name)[rows or ...]
            return np.asarray(tensors.get_slice(key)[rows] if rows else tensors.get_tensor(key))

    def read_linear(
        self, names: Sequence[str], sizes: Sequence[int] | None, *, stored_dtype: bool = False
    ) -> list[tuple[FloatArray, FloatArray]]:
        """The weights and biases of linear layers, concatenated by output and split into `sizes`.

        With `stored_dtype`, the weights are not converted to float32.
        """
        read_weight = self.read_stored if stored_dtype else self.__getitem__
        weights = [read_weight(f"{name}.weight") for name in names]
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(len(weight), np.float32)
            for name, weight in zip(names, weights, strict=True)
        ]
        weight = np.concatenate(weights)
        bias = np.concatenate(biases)
        sizes = sizes or [len(weight)]
        if weight.ndim != 2 or len(weight) != sum(sizes) or bias.shape != (len(weight),):
            raise ResiftError(
                f"{names[0]} of {self.name} has weight shape {weight.shape} and bias shape {bias.shape}, "
                f"but config.json implies {sum(sizes)} outputs. Save or download the model again."
            )
        split_indices = np.cumsum(sizes)[:-1]
        return list(zip(np.split(weight, split_indices), np.split(bias, split_indices), strict=True))

    def read_folded_attention(
        self, key_name: str, value_name: str, config: AttentionConfig
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Per head: Wₖᵀ / √head_size, Wᵥ and its bias. With them, `cls_attention` projects no token.

        q·(Wₖx) = (Wₖᵀq)·x, and Wᵥ can apply after the weighted sum. The key bias shifts all of a query's
        scores equally, so the softmax removes it.
        """
        (key_weight, _), (value_weight, value_bias) = self.read_linear(
            (key_name, value_name), config.qkv_sizes[1:]
        )
        shape = config.num_heads, config.head_size, -1
        scaled_keys = key_weight.reshape(shape).mT * config.head_size**-0.5
        return scaled_keys, value_weight.reshape(shape), value_bias.reshape(shape[:2])

    def read_position_projections(self, config: AttentionConfig) -> tuple[FloatArray, FloatArray]:
        """The queries and the keys of `config.relative_positions`, each [num_heads, 2 * span, head_size]."""
        positions = config.relative_positions
        assert positions
        table = self[f"{positions.embedding}.weight"]
        layers = self.read_linear((positions.query, positions.key), config.qkv_sizes[:2])
        if table.shape != (expected := (2 * positions.span, layers[0][0].shape[1])):
            raise ResiftError(
                f"{positions.embedding} of {self.name} has weight shape {table.shape}, but config.json "
                f"implies {expected}. Save or download the model again."
            )
        if positions.norm:
            centered = table - table.mean(axis=1, keepdims=True)
            normalized = centered / np.sqrt(table.var(axis=1, keepdims=True) + positions.eps)
            table = normalized * self[f"{positions.norm}.weight"] + self[f"{positions.norm}.bias"]
        queries, keys = (
            (table @ weight.T + bias).reshape(len(table), config.num_heads, -1).swapaxes(0, 1).copy()
            for weight, bias in layers
        )
        return queries, keys

    def save_weights(self, directory: Path, overrides: Mapping[str, FloatArray]) -> None:
        """Write the weight files to `directory`, with the tensors in `overrides` replaced."""
        for relative_path, prefix in self.weight_files.items():
            tensors = {
                name.removeprefix(prefix): add_padding(
                    overrides[name] if name in overrides else self[name], location.shape
                )
                for name, location in self._tensor_locations.items()
                if location.file == self.directory / relative_path
            }
            save_tensors(tensors, directory / relative_path)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the vocabulary and the settings.

        Run records, journals and cascades store it, so the files that it covers and their order are fixed.
        """
        module_names = [f"{module['path']}/config.json" for module in self.modules[1:]]
        files = (self.directory / name for name in (*_FINGERPRINT_FILES, *module_names))
        digests = [*self._weight_digests, *(hash_file(file) for file in files if file.is_file())]
        return hashlib.sha256(b"".join(digests)).hexdigest()[:32]

    @cached_property
    def weights_key(self) -> str:
        """A hash of what maps token ids to outputs: the weights and the architecture's settings."""
        config = {key: value for key, value in self.config.items() if key not in _PROVENANCE_KEYS}
        config |= self.row_differences
        return stable_hash([digest.hex() for digest in self._weight_digests], config, self.module_configs)

    @cached_property
    def _weight_digests(self) -> list[bytes]:
        return [hash_file(file) for file in self._file_stats]

    def _add_tensor(self, file: Path, prefix: str, key: str, shape: tuple[int, ...]) -> None:
        stem, dot, suffix = key.rpartition(".")
        names = convert_weight_name(self.config, stem + dot + _LEGACY_SUFFIXES.get(suffix, suffix))
        if len(names) == 1:
            self._tensor_locations[prefix + names[0]] = _TensorLocation(file, key, shape, None)
            return
        row_count = shape[0] // len(names)
        for index, name in enumerate(names):
            location = _TensorLocation(file, key, (row_count, *shape[1:]), index * row_count)
            self._tensor_locations[prefix + name] = location

    def _get_location(self, name: str) -> _TensorLocation:
        if name not in self._tensor_locations:
            raise ResiftError(f"{self.name} lacks the weight {name}. Save or download the whole model again.")
        return self._tensor_locations[name]

    def _check_unquantized(self, key: str, dtype: str) -> None:
        """Integer buffers, such as position ids and attention masks, are not quantized weights."""
        suffix = key.rpartition(".")[2]
        is_integer_weight = suffix.endswith("weight") and dtype not in _FLOAT_DTYPES
        if is_integer_weight or dtype.startswith("F8") or suffix.startswith(_QUANTIZATION_TENSORS):
            raise ResiftError(
                f"{self.name} has quantized weights ({key} is {dtype}), which resift cannot read. "
                "Use the fp32, fp16 or bf16 checkpoint; precision='int8' quantizes it on load."
            )

    def _open_weight_file(self, file: Path) -> Any:
        if not file.is_file():
            remedy = "Save or download the whole model again."
            if file == self.directory / "model.safetensors" or any(file.parent.glob("*.bin")):
                remedy = (
                    "Pickled weights can run code and are never read: save the model again as safetensors, "
                    "with transformers' save_pretrained."
                )
            raise IncompleteCheckpointError(
                f"{self.name} has no {file.relative_to(self.directory)}. {remedy}"
            )
        try:
            return safe_open(file, framework="np")
        except SafetensorError as error:
            raise ResiftError(f"{file} is damaged ({error}). Save or download it again.") from error


def _get_mtime_and_size(file: Path) -> tuple[int, int]:
    stat = file.stat()
    return stat.st_mtime_ns, stat.st_size
