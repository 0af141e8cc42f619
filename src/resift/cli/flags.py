"""Flags that several commands share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from resift.data.options import ColumnNames
from resift.errors import ResiftError
from resift.models.options import ModelOptions
lazy from resift.cluster.dask import connect_client

Json = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace an output that resift did not write, or a model or cascade."),
]
Report = Annotated[
    Path | None,
    Option(metavar="FILE.html", help="Write a page that shows which queries changed, and how."),
]
IncludeSeen = Annotated[
    bool, Option("--include-seen", help="Also measure the queries that a model was trained on.")
]
Measures = Annotated[
    list[str] | None,
    Option("--measure", "-m", help="Measure to report. Repeatable. Default: nDCG@10, RR@10, AP and R@100."),
]
Depth = Annotated[
    int | None,
    Option(help="Top candidates to re-rank. The rest rank below them. Default: as tuned, else all."),
]
FuseWeight = Annotated[
    float | None, Option(help="Weight of the first-stage score, from 0 to 1. Default: as tuned, else 0.")
]
MinScore = Annotated[
    float | None, Option(help="Omit passages with a lower score, from 0 to 1. Default: as tuned, else 0.")
]
Cascade = Annotated[
    bool | None,
    Option(
        "--cascade/--no-cascade",
        help="Stop low-scoring candidates early. May miss a few of the top k. Needs `resift calibrate`.",
    ),
]
Cluster = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Address of a Dask scheduler to run on, such as tcp://HOST:8786."),
]

_DATA = "Data"
Data = Annotated[
    str, Argument(help="Directory, file or BOOK.xlsx#SHEET of a collection, or an ir_datasets id.")
]
Split = Annotated[str, Option(help="Split whose queries are used.", rich_help_panel=_DATA)]
TrainingSplit = Annotated[
    str | None, Option(help="Split to train on. Default: train, or the only split.", rich_help_panel=_DATA)
]
Candidates = Annotated[
    Path | None,
    Option(help="Run file to re-rank, instead of the collection's or BM25's.", rich_help_panel=_DATA),
]
RelevanceLevel = Annotated[
    int | None, Option(help="Lowest grade that counts as relevant.", rich_help_panel=_DATA)
]
Language = Annotated[str | None, Option(help="BM25's language, such as en or fr.", rich_help_panel=_DATA)]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="The table column that has a role, such as label=rating. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
LabelMap = Annotated[
    list[str] | None,
    Option(
        "--label-map",
        metavar="WORD=GRADE",
        help="The grade of a label that is a word, such as Exact=2. Repeatable.",
        rich_help_panel=_DATA,
    ),
]
Encoding = Annotated[
    str | None,
    Option(
        help="Text encoding of the data, such as cp1252 or utf-16. Default: UTF-8.", rich_help_panel=_DATA
    ),
]

MODEL_HELP = {
    "model": "Hugging Face Hub name, or model directory.",
    "revision": "Hub branch, tag or commit.",
    "device": "auto, cpu, cuda, cuda:N or mps.",
    "precision": "auto selects the lowest precision that passes a self-check.",
    "max_length": "Maximum number of tokens in a query and passage together.",
    "long": "How a longer passage is scored. Default: as in training, else max.",
    "threads": "Number of CPU threads. Default: all.",
    "label": "Name of the relevant class, if the model has several.",
    "instruction": "What counts as relevant, for a model whose prompt has a slot for that.",
    "prompt": "Built-in prompt, for a renamed copy of the model that it belongs to.",
}


Command = Callable[..., None]


def parse_columns(arguments: list[str] | None) -> ColumnNames | None:
    """`--column ROLE=NAME` arguments as `columns`. NAME may be empty or contain `=`."""
    pairs = []
    for argument in arguments or ():
        role, separator, name = argument.partition("=")
        if not (role and separator):
            raise ResiftError(f"--column {argument!r} must be ROLE=NAME, such as label=rating.")
        pairs.append((role, name))
    # `negative` is the one role that several columns can have.
    negative_names = [name for role, name in pairs if role == "negative"]
    columns = _build_mapping("--column", [(role, name) for role, name in pairs if role != "negative"])
    return {**(columns or {}), "negative": negative_names} if negative_names else columns


def parse_label_map(arguments: list[str] | None) -> dict[str, int] | None:
    """`--label-map WORD=GRADE` arguments as `label_map`. A word may contain `=`."""
    pairs = []
    for argument in arguments or ():
        word, _, grade = argument.rpartition("=")
        if not (word and grade.removeprefix("-").isdecimal()):
            raise ResiftError(
                f"--label-map {argument!r} must be WORD=GRADE with an integer grade, such as Exact=2."
            )
        pairs.append((word, int(grade)))
    return _build_mapping("--label-map", pairs)


def _build_mapping[Value](flag: str, pairs: list[tuple[str, Value]]) -> dict[str, Value] | None:
    mapping: dict[str, Value] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) != value:
            raise ResiftError(f"{flag} sets {key!r} to both {mapping[key]!r} and {value!r}. Give one.")
    return mapping or None


def connect_executor(cluster: str | None) -> AbstractContextManager[Executor | None]:
    return nullcontext() if cluster is None else connect_client(cluster)


def print_result(result: Any, as_json: bool) -> None:
    """`result` has `to_dict` and `__str__`."""
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def expand_options(
    keyword: str, options_type: type, panel: str, help_texts: Mapping[str, str] | None = None
) -> Callable[[Command], Command]:
    """Replace a command's dataclass parameter by a flag for each field, or for those in `help_texts`."""
    help_texts = help_texts or {field.name: field.metadata["help"] for field in fields(options_type)}

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def call_command(**arguments: Any) -> None:
            options = options_type(**{name: arguments.pop(name) for name in help_texts})
            command(**arguments, **{keyword: options})

        parameters = dict(inspect.signature(command).parameters)
        del parameters[keyword]
        for name, text in help_texts.items():
            field = inspect.signature(options_type).parameters[name]
            flag = Annotated[field.annotation, Option(help=text, rich_help_panel=panel)]  # type: ignore[name-defined]
            parameters[name] = field.replace(annotation=flag, kind=inspect.Parameter.KEYWORD_ONLY)
        call_command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        call_command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
        return call_command

    return decorate_command


with_model = expand_options("model", ModelOptions, "Model", MODEL_HELP)
_SHARED_MODEL_HELP = {name: text for name, text in MODEL_HELP.items() if name != "model"}
with_teacher = expand_options("scoring", ModelOptions, "Teacher", _SHARED_MODEL_HELP)
with_shared_model_options = expand_options("shared", ModelOptions, "Model", _SHARED_MODEL_HELP)


def list_model_options(names: list[str] | None, shared: ModelOptions) -> list[ModelOptions]:
    """The options of each repeated `--model`, or of the default model."""
    if shared.revision and names and len(names) > 1:
        raise ResiftError(
            f"--revision {shared.revision} applies to one --model, but {len(names)} were given."
        )
    return [replace(shared, model=name) for name in names or [shared.model]]
