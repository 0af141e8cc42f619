"""The schema of a study's spec, and reading one from TOML."""

import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from resift.data.lines import read_all_lines
from resift.data.readers.webap import Negatives
from resift.data.tables.sources import split_sheet_path
from resift.errors import ResiftError
from resift.models.options import ModelOptions
from resift.pipeline.stages import FIRST_STAGE
from resift.sampling.options import SamplingOptions, suggest_name
from resift.training.options import TrainingOptions

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
ARM_DISPLAY_KEYS = {"name", "x", "series"}
"""The keys of an arm that affect only the report."""

_STUDY_WIDE_KEYS = {"seed", "measure", "dev_queries", "dev_depth", "device", "precision", "threads", "engine"}
_PATH_KEYS = ("data", "dev", "candidates", "model", "teacher")


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class DataSpec(_StrictModel):
    """The arguments of `resift.load`. `candidates = "bm25"` ignores the collection's own candidates."""

    data: str | None = None
    split: str | None = None
    candidates: str | None = None
    relevance_level: int | None = None
    language: str | None = None
    negatives: Negatives = "normal"
    columns: dict[str, str | list[str] | None] | None = None
    label_map: dict[str, int] | None = None
    encoding: str | None = None

    def __hash__(self) -> int:
        """The default hash fails on the dict fields."""
        return hash((self.data, self.split, self.candidates))

    def get_data_overrides(self) -> dict[str, Any]:
        """The arguments of `resift.load` that this table sets explicitly."""
        return self.model_dump(include=set(DataSpec.model_fields), exclude_unset=True)


class TestSetSpec(DataSpec):
    """A test set. The default is the `test` split of the study's data, or the current fold."""

    name: str = "test"
    note: str = ""
    one_positive: bool = False
    """Keep the judgment of only one relevant passage per query, as in a shallowly judged test set."""
    max_queries: int | None = Field(default=None, ge=2)
    """Test on a fixed sample of this many queries. The others may be used for training."""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.note})" if self.note else self.name

    @property
    def can_use_folds(self) -> bool:
        return not self.data and not self.split


class Prices(_StrictModel):
    query: float = Field(ge=0)
    judgment: float = Field(gt=0)
    budget: float | None = Field(None, gt=0)
    """If set, each arm's `num_queries` is the largest that this budget covers."""


_option_fields: dict[str, Any] = {
    option.name: (option.type, option.default)
    for options_class in (SamplingOptions, TrainingOptions, ModelOptions)
    for option in fields(options_class)
    if option.name not in _STUDY_WIDE_KEYS
}
ArmOptions: Any = create_model(
    "ArmOptions", __base__=DataSpec, depth=(int, Field(10, ge=2)), trained=(bool, True), **_option_fields
)
"""The `[options]` table. Its `DataSpec` fields change only the training data."""


class Arm(ArmOptions):  # type: ignore[misc]
    """One configuration that the study compares."""

    name: str
    x: float | None = None
    """The arm's x coordinate in the figure."""
    series: str = ""
    """The name of the arm's curve in the figure."""


class Spec(DataSpec):
    version: Literal[1] = 1
    title: str = "Study"
    question: str = ""
    notes: list[str] = []
    """Shown in the report after the findings."""
    axis: str = ""
    reference: str | None = None
    """The arm that the others are compared with, or "first stage". Default: the best on validation."""
    dev: str | None = None
    dev_queries: int = Field(200, ge=1)
    seeds: list[int] = Field([0, 1, 2], min_length=1)
    folds: int | None = Field(None, ge=2)
    measures: list[str] = Field(["nDCG@10", "RR@10", "AP"], min_length=1)
    precision: Literal["fp32", "bf16", "int8"] = "fp32"
    prices: Prices | None = None
    options: ArmOptions = ArmOptions()
    arms: list[Arm] = Field(min_length=1)
    tests: list[TestSetSpec] = Field([TestSetSpec()], min_length=1)


_SCHEMAS = {None: Spec, "arms": Arm, "options": ArmOptions, "tests": TestSetSpec, "prices": Prices}


def read_spec(
    source: str | Path | Mapping[str, Any],
    data: str | Path | None = None,
    model: str | Path | None = None,
    **table_options: Any,
) -> Spec:
    """Read a file, a preset or a dict. The other arguments override its keys, unless they are None."""
    source_name = "The spec" if isinstance(source, Mapping) else source
    table = (
        _resolve_table(dict(source), Path()) if isinstance(source, Mapping) else _read_table(source, Path())
    )
    overrides = {key: value for key, value in table_options.items() if value is not None}
    overrides |= {"data": str(data)} if data else {}
    overrides |= {"options": {"model": str(model)}} if model else {}
    try:
        spec = Spec.model_validate(_merge_tables(table, overrides))
    except ValidationError as error:
        raise ResiftError(f"{source_name}: {' '.join(map(_format_error, error.errors()))}") from None
    identifiers = [
        *(f"arm {arm.name!r}" for arm in spec.arms),
        *(f"test {test.name!r}" for test in spec.tests),
        *(f"seed {seed}" for seed in spec.seeds),
    ]
    [(identifier, count)] = Counter(identifiers).most_common(1)
    if count > 1:
        raise ResiftError(f"{source_name}: the {identifier} occurs {count} times. Make each one unique.")
    names = [FIRST_STAGE, *(arm.name for arm in spec.arms)]
    if spec.reference is not None and spec.reference not in names:
        raise ResiftError(
            f"{source_name}: reference={spec.reference!r} is unknown. {suggest_name(spec.reference, names)}"
        )
    return spec


def _read_table(source: str | Path, directory: Path, extending: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Read a file relative to `directory`, or else a preset. `extending` lists the files that extend it."""
    path = directory / Path(source).expanduser()
    if not path.is_file():
        if source not in PRESETS:
            raise ResiftError(f"{source} is neither a file nor a preset: {', '.join(PRESETS)}.")
        path = PRESETS[str(source)]
    if path.resolve() in extending:
        raise ResiftError(f"{path} extends itself. Remove the cycle of extends keys.")
    try:
        table = tomllib.loads("".join(read_all_lines(path)))
    except tomllib.TOMLDecodeError as error:
        raise ResiftError(f"{path} is not valid TOML: {error}.") from None
    return _resolve_table(table, path.parent, (*extending, path.resolve()))


def _resolve_table(
    table: dict[str, Any], directory: Path, extending: tuple[Path, ...] = ()
) -> dict[str, Any]:
    """Apply the `extends` key, and resolve paths against `directory`."""
    base = _read_table(str(table.pop("extends")), directory, extending) if "extends" in table else {}
    return _merge_tables(base, _resolve_paths(table, directory))


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Nested tables are merged key by key. Any other value, including the list of arms, is replaced."""
    return base | {
        key: base[key] | value if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in overrides.items()
    }


def _resolve_paths(value: Any, directory: Path, key: str = "") -> Any:
    """A path that does not exist under `directory` is kept, because it may name a hub model or a dataset."""
    if isinstance(value, dict) and key not in ("columns", "label_map"):
        return {name: _resolve_paths(item, directory, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_resolve_paths(item, directory) for item in value]
    if key in _PATH_KEYS and isinstance(value, str | Path):
        return str(directory / value if split_sheet_path(directory / value)[0].exists() else value)
    return value


def _format_error(error: Any) -> str:
    """Describe one pydantic error. Arms and tests are numbered from 1."""
    location = ".".join(str(part + 1 if isinstance(part, int) else part) for part in error["loc"])
    if error["type"] != "extra_forbidden":
        value_clause = "" if error["type"] == "missing" else f" is {error['input']!r:.60}"
        return f"{location}{value_clause}: {error['msg']}."
    key = error["loc"][-1]
    table_name = error["loc"][0] if len(error["loc"]) > 1 else None
    if table_name in ("arms", "options") and key in _STUDY_WIDE_KEYS:
        return f"{location} applies to the whole study, so it cannot be set in an arm or under [options]."
    if table_name is None and key in ArmOptions.model_fields:
        return f"The key {key} belongs under [options]."
    return f"The key {location} is unknown. {suggest_name(key, _SCHEMAS[table_name].model_fields)}"
