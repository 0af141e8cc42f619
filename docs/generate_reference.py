"""Prints reference.md: the Python API and the commands, from their signatures, docstrings and help."""

import ast
import inspect
import re
import sys
from annotationlib import Format, get_annotations, type_repr
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from itertools import pairwise
from typing import Any, Literal, TypeAliasType, get_args, get_origin

from typer.main import get_command

import resift
from resift.cli.app import app
from resift.engines.info import ModelInfo
from resift.models.options import ModelOptions
from resift.sampling.options import SamplingOptions
from resift.training.options import TrainingOptions

OPTION_CLASSES = (ModelOptions, SamplingOptions, TrainingOptions)
PUBLIC_METHODS = ("rerank", "rerank_many", "logits", "passages", "to_dict")
"""Any other method of a documented class is internal."""
MAX_SIGNATURE_WIDTH = 100
INTRODUCTION = """\
# Reference

`make reference` generates this page from the code.

[Python API](#python-api), [options](#options), [results](#results), [type aliases](#type-aliases),
[commands](#commands)."""


def format_table(titles: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [titles, ["---"] * len(titles)]
    lines += [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_docstring(docstring: str | None) -> str:
    """An `Args:` section becomes a list."""
    text, _, arguments = inspect.cleandoc(docstring or "").partition("Args:\n")
    arguments = re.sub(r"^    (\w+):", r"- `\1`:", arguments, flags=re.MULTILINE)
    return text + re.sub(r"^ +", "  ", arguments, flags=re.MULTILINE)


def format_signature(name: str, function: Any) -> str:
    signature = inspect.signature(function, annotation_format=Format.STRING)
    signature = signature.replace(
        parameters=[item for item in signature.parameters.values() if item.name != "self"]
    )
    if inspect.isclass(function):
        signature = signature.replace(return_annotation=signature.empty)
    text = signature.format(max_width=MAX_SIGNATURE_WIDTH - len(name), quote_annotation_strings=False)
    return f"```text\n{name}{text}\n```"


def parse_class(cls: type) -> tuple[str | None, dict[str, str]]:
    """The docstring as written (a dataclass generates one if it has none), and the docstring per field."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    field_docstrings = {}
    for nodes in pairwise(definition.body):
        match nodes:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                field_docstrings[name] = text
    return ast.get_docstring(definition), field_docstrings


def format_default(field: Field) -> str:
    return "" if field.default is MISSING else f"`{field.default!r}`"


def render_class(cls: type) -> Iterator[str]:
    docstring, field_docstrings = parse_class(cls)
    yield f"### {cls.__name__}"
    if cls is resift.Reranker:
        yield format_signature("resift.Reranker", cls)
    yield format_docstring(docstring)
    annotations = get_annotations(cls, format=Format.STRING)
    if cls in OPTION_CLASSES:
        yield format_table(
            ["Field", "Type", "Default", "Description"],
            (
                (
                    f"`{field.name}`",
                    f"`{annotations[field.name]}`",
                    format_default(field),
                    field.metadata.get("help", ""),
                )
                for field in fields(cls)
            ),
        )
        return
    attributes = {
        name: (annotation, field_docstrings.get(name, "")) for name, annotation in annotations.items()
    }
    for name, member in vars(cls).items():
        if getter := getattr(member, "fget", None) or getattr(member, "func", None):
            attributes[name] = (get_annotations(getter, format=Format.STRING)["return"], getter.__doc__ or "")
    rows = [
        (f"`{name}`", f"`{type_name}`", text)
        for name, (type_name, text) in attributes.items()
        if name[0] != "_"
    ]
    yield format_table(["Attribute", "Type", "Description"], rows) if rows else ""
    for name in filter(vars(cls).__contains__, PUBLIC_METHODS):
        if inspect.isfunction(method := vars(cls)[name]):
            yield format_signature(f"{cls.__name__}.{name}", method)
            yield format_docstring(method.__doc__)


def find_type_aliases(objects: Iterable[Any]) -> dict[str, str]:
    """The definition of each alias that the annotations of `objects` use."""
    aliases = {}
    for item in objects:
        annotated = item.__init__ if item is resift.Reranker else item
        for name in re.findall(r"\w+", " ".join(get_annotations(annotated, format=Format.STRING).values())):
            value = vars(sys.modules[item.__module__]).get(name)
            if isinstance(value, TypeAliasType) or get_origin(value):
                definition = type_repr(value.__value__ if isinstance(value, TypeAliasType) else value)
                aliases[name] = re.sub(r"\b(\w+\.)+(?=\w)", "", definition)  # Removes module names.
    return aliases


def render_api() -> Iterator[str]:
    exports = [getattr(resift, name) for name in resift.__all__]
    yield "## Python API"
    for item in exports:
        if inspect.isclass(item):
            yield from render_class(item)
        else:
            yield f"### {item.__name__}"
            yield format_signature(f"resift.{item.__name__}", item)
            yield format_docstring(item.__doc__)
    yield "## Options"
    yield "`sample` and `train` accept fields of these classes as keywords. See each function for which ones."
    for cls in OPTION_CLASSES:
        yield from render_class(cls)
    return_types = (get_annotations(item)["return"] for item in exports if inspect.isfunction(item))
    result_classes = [
        cls for cls in dict.fromkeys([ModelInfo, *return_types]) if is_dataclass(cls) and cls not in exports
    ]
    yield "## Results"
    yield "`Reranker.info` is a `ModelInfo`. The functions above return the other classes."
    for cls in result_classes:
        yield from render_class(cls)
    aliases = find_type_aliases([*exports, *OPTION_CLASSES, *result_classes])
    yield "## Type aliases"
    yield format_table(
        ["Alias", "Definition"], ((f"`{name}`", f"`{aliases[name]}`") for name in sorted(aliases))
    )


def format_parameter(parameter: Any) -> tuple[str, str, str, str]:
    is_option = parameter.param_type_name == "option"
    names = [*parameter.opts, *parameter.secondary_opts] if is_option else [parameter.name.upper()]
    annotation = parameter.type_descriptor.annotation
    if get_origin(annotation) is list:
        [annotation] = get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    if get_origin(annotation) is Literal:
        value = ", ".join(f"`{choice}`" for choice in get_args(annotation))
    elif is_option and parameter.is_flag:
        value = ""
    else:
        value = parameter.metavar or annotation.__name__.lower()
    has_default = parameter.default is not None and parameter.default is not False
    default = "required" if parameter.required else f"`{parameter.default}`" if has_default else ""
    return ", ".join(f"`{name}`" for name in names), value, default, parameter.help or ""


def render_commands() -> Iterator[str]:
    yield "## Commands"
    yield "`resift --version` prints the version, and `resift COMMAND --help` a command's help."
    for name, command in get_command(app).commands.items():
        yield f"### resift {name}"
        yield format_docstring(command.help)
        yield "```text\n{}\n```".format(command.epilog.replace("\n\n", "\n"))
        yield format_table(
            ["Argument or flag", "Value", "Default", "Description"], map(format_parameter, command.params)
        )


def render_reference() -> str:
    blocks = (INTRODUCTION, *render_api(), *render_commands())
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(render_reference().encode())
