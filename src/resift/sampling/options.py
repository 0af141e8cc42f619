"""The sampling options, which the Python API, the command line and study specs share."""
# ruff: noqa: RUF009  `define_option` returns a dataclass field.

import difflib
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from resift.errors import ResiftError
from resift.models.options import check_choice, check_counts

NegativeSource = Literal["retrieved", "judged", "random", "mixed"]


def define_option[T](default: T, help_text: str) -> T:
    """A dataclass field with the help text of its command-line flag."""
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True)
class SamplingOptions:
    """How the queries, positives and negatives of a training set are selected."""

    num_queries: int | None = define_option(None, "Number of queries to sample. Default: all.")
    num_positives: int | None = define_option(
        None, "Positives per query. Default: 1 with --num-queries, otherwise up to 10."
    )
    num_negatives: int = define_option(7, "Negatives per positive.")
    min_positives: int = define_option(1, "Sample only queries with at least this many positives.")
    negatives_from: NegativeSource = define_option(
        "retrieved", "Source of the negatives. retrieved uses the candidates, or BM25 if there are none."
    )
    skip_top: int = define_option(0, "Number of top ranks to exclude from the retrieved negatives.")
    max_rank: int | None = define_option(
        None, "Last rank of the retrieved negatives. Default: 100, or more if the sample requires it."
    )
    negative_level: int = define_option(0, "Maximum relevance grade of a negative.")
    teacher: str | None = define_option(None, "Model that scores the groups. It makes judgments optional.")
    teacher_margin: float | None = define_option(
        None,
        "Drop negatives that the teacher scores within this many standard deviations of their positive. "
        "Default: 0.2; margin-mse drops none.",
    )
    seed: int = define_option(
        0, "Random seed of the sample and, in training, of new weights, order and dropout."
    )

    def __post_init__(self) -> None:
        check_counts(self, "num_queries", "num_positives", "num_negatives", "min_positives", "max_rank")
        check_counts(self, "skip_top", "negative_level", "seed", minimum=0)
        check_choice("negatives_from", self.negatives_from, NegativeSource)
        check_number("teacher_margin", self.teacher_margin or 0, -math.inf, math.inf)
        if self.max_rank is not None and self.max_rank <= self.skip_top:
            raise ResiftError(f"skip_top={self.skip_top} must be less than max_rank={self.max_rank}.")

    @property
    def allows_top_negatives(self) -> bool:
        """Whether the top-ranked candidates can be negatives."""
        return self.uses_source("retrieved") and not self.skip_top

    def uses_source(self, source: str) -> bool:
        """Whether any negatives come from `source`."""
        return self.negatives_from in (source, "mixed")

    def to_dict(self) -> dict[str, Any]:
        """The stored form. Its keys are part of job records and trial names."""
        return {
            "num_queries": self.num_queries,
            "num_positives": self.num_positives,
            "num_negatives": self.num_negatives,
            "min_positives": self.min_positives,
            "negatives_from": self.negatives_from,
            "skip_top": self.skip_top,
            "max_rank": self.max_rank,
            "negative_level": self.negative_level,
            "teacher": self.teacher,
            "teacher_margin": self.teacher_margin,
            "seed": self.seed,
        }


def check_number(name: str, value: object, minimum: float, maximum: float) -> None:
    if not isinstance(value, int | float) or not minimum <= value <= maximum:
        raise ResiftError(f"{name}={value!r} must be a number from {minimum} to {maximum}.")


def suggest_name(name: str, known_names: Collection[str]) -> str:
    """The remedy for an unknown `name`: its closest match, or else all of `known_names`."""
    matches = difflib.get_close_matches(name, known_names, 1)
    return f"Did you mean {matches[0]}?" if matches else f"Use any of: {', '.join(known_names)}."


def split_options(keywords: Mapping[str, Any], *option_classes: type) -> list[Any]:
    """Build each dataclass from the `keywords` that name its fields. An unknown keyword is an error."""
    field_names = {cls: [option.name for option in fields(cls)] for cls in option_classes}
    known_names = [name for names in field_names.values() for name in names]
    for name in keywords.keys() - known_names:
        raise ResiftError(f"The option {name!r} is unknown. {suggest_name(name, known_names)}")
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
    }
    return [
        cls(**{name: values[name] for name in names if name in values}) for cls, names in field_names.items()
    ]
