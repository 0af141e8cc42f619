"""Evaluating one run. ir_measures computes the values, from hits that are already ranked."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import batched, compress, count
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, cast

lazy import ir_measures

from resift.data.collection import Collection
from resift.data.labels import MAX_GRADE, convert_grades
from resift.data.loading import load_judged
from resift.data.options import ColumnNames, LabelMap
from resift.data.readers.detect import Source, is_collection
from resift.data.trec import Qrels, RunSource, RunView, rank_passages, read_qrels, read_run
from resift.errors import ResiftError
from resift.evaluation.run_record import exclude_seen_queries, find_record

Judgments = Qrels | Source

DEFAULT_MEASURES = ("nDCG@10", "RR@10", "AP", "R@100")
JUDGED_MEASURE = "Judged@10"
MISSING_MEASURES_MESSAGE = (
    "Measures need ir_measures, which is not installed on Linux ARM because it has no wheel there. "
    "Install a C++ compiler, then run: pip install ir_measures"
)

# Each depends only on the hits up to its cutoff or, without one, up to the last judged hit.
_FAMILIES = ("nDCG", "AP", "MAP", "RR", "MRR", "P", "R", "Recall", "Success", "Rprec", "Bpref", "Judged")
_MEASURE_PATTERN = re.compile(
    r"(?P<family>[a-z]+)(\((?P<parameters>[^()]+)\))?(@(?P<cutoff>[1-9]\d{0,8}))?", re.I
)
_PARAMETER_PATTERN = re.compile(r"\s*(rel=(?P<rel>[1-9]\d{0,5})|(?P<judged_only>judged_only=True))\s*", re.I)

_BATCH_QUERY_COUNT = 100
"""Queries are measured in batches, which bounds the memory of the copies for ir_measures."""


class Measure(NamedTuple):
    definition: Any
    """The ir_measures object."""
    judged_only: bool
    """Whether hits without a judgment are removed first, as by `trec_eval -J`."""


class LoadedJudgments(NamedTuple):
    qrels: Qrels
    relevance_level: int
    collection: Collection | None
    """None for bare judgments, which have no texts."""


@dataclass(frozen=True)
class Evaluation:
    """A run's value for each measure and judged query. A query that the run lacks counts as 0."""

    per_query: dict[str, dict[str, float]]
    judged: float
    """The mean fraction of a top 10 that has a judgment."""
    missing: list[str]
    """Judged queries with no hits."""
    unjudged: list[str]
    """Queries of the run with no judgments. They are excluded."""

    @property
    def means(self) -> dict[str, float]:
        return {measure: fmean(values.values()) for measure, values in self.per_query.items()}


def can_measure() -> bool:
    return find_spec("ir_measures") is not None


def parse_measures(
    names: str | Sequence[str], relevance_level: int = 1, judged_only: bool = False
) -> dict[str, Measure]:
    """The measure for each name. The parser of ir_measures fails on Python 3.14."""
    if not can_measure():
        raise ResiftError(MISSING_MEASURES_MESSAGE)
    if not names:
        raise ResiftError("measures is empty. Name at least one, such as nDCG@10.")
    if not 1 <= relevance_level <= MAX_GRADE:
        raise ResiftError(f"relevance_level={relevance_level} must be a grade of 1 or more.")
    return {
        name: _parse_measure(name, relevance_level, judged_only)
        for name in ([names] if isinstance(names, str) else names)
    }


def _parse_measure(name: str, relevance_level: int, judged_only: bool) -> Measure:
    match = _MEASURE_PATTERN.fullmatch(name)
    family = match and next((known for known in _FAMILIES if known.lower() == match["family"].lower()), None)
    arguments = _parse_arguments(match["parameters"]) if match else None
    if not match or not family or arguments is None:
        raise ResiftError(
            f"The measure {name!r} is unknown. Write one like nDCG@10, AP, P(rel=2)@5 or "
            f"nDCG(judged_only=True)@10, from: {', '.join(_FAMILIES)}."
        )
    measure = getattr(ir_measures, family)
    supported_names = measure.SUPPORTED_PARAMS.keys()
    # Judged@k of the judged hits would always be 1.
    if family != "Judged":
        judged_only = bool(arguments.pop("judged_only", judged_only))
    parameters = arguments | ({"cutoff": int(match["cutoff"])} if match["cutoff"] else {})
    if unsupported := parameters.keys() - supported_names:
        raise ResiftError(f"The measure {name!r} takes no {min(unsupported)}. Remove it.")
    if family in ("P", "R", "Recall", "Success", "Judged") and "cutoff" not in parameters:
        raise ResiftError(f"The measure {name!r} needs a cutoff, as in {name}@10.")
    definition = measure(**({"rel": relevance_level} if "rel" in supported_names else {}) | parameters)
    return Measure(definition, judged_only and family != "Judged")


def _parse_arguments(text: str | None) -> dict[str, int] | None:
    """The arguments between a measure's parentheses. None if one is unknown or repeated."""
    arguments: dict[str, int] = {}
    for argument in text.split(",") if text else ():
        match = _PARAMETER_PATTERN.fullmatch(argument)
        if not match or (key := "rel" if match["rel"] else "judged_only") in arguments:
            return None
        arguments[key] = int(match["rel"] or True)
    return arguments


def evaluate(
    qrels: Judgments,
    run: RunSource,
    measures: str | Sequence[str] = DEFAULT_MEASURES,
    *,
    relevance_level: int | None = None,
    judged_only: bool = False,
    include_seen: bool = False,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> Evaluation:
    """Measure a run. Each input is `{query: {passage: value}}`, a table or a file, or `qrels` a collection.

    Binary measures count grades of `relevance_level` and up: by default the collection's, or else 1.
    nDCG uses the grades as gains. `judged_only` removes the hits that have no judgment, as `trec_eval -J`
    does. The queries that the run's model was trained on are excluded, unless `include_seen`. `columns` is
    for tables, `label_map` for the judgments and `encoding` for text files, as in `load`.
    """
    qrels, relevance_level, _ = load_judgments(
        qrels, relevance_level, columns=columns, label_map=label_map, encoding=encoding
    )
    parsed_measures = parse_measures(measures, relevance_level, judged_only)
    record = find_record(run)
    measured_qrels = qrels if include_seen else exclude_seen_queries(qrels, [record])
    return measure_run(
        measured_qrels, read_run(run, columns=columns, encoding=encoding), parsed_measures, judged_ids=qrels
    )


def measure_run(
    qrels: Qrels,
    run: RunView,
    requested: dict[str, Measure],
    *,
    judged_ids: Container[str],
    name: str = "run",
) -> Evaluation:
    """Compute the `requested` result of `parse_measures` on the queries of `qrels`.

    `judged_ids` also has the queries that were excluded from `qrels`. `name` is for error messages.
    """
    parsed = requested | parse_measures(JUDGED_MEASURE)
    if not any(query in run for query in qrels):
        raise ResiftError(
            f"No query is in both the {name} ({_format_first_ids(run)}) and the judgments "
            f"({_format_first_ids(qrels)}). Check the split and the ids."
        )
    values: dict[Measure, dict[str, float]] = {measure: {} for measure in parsed.values()}
    missing = []
    for queries in batched(qrels, _BATCH_QUERY_COUNT, strict=False):
        rankings = {query: rank_passages(hits) for query in queries if (hits := run.get(query))}
        missing += [query for query in queries if query not in rankings]
        batch_values = _compute_values(set(values), {query: qrels[query] for query in queries}, rankings)
        for measure, by_query in batch_values.items():
            values[measure] |= by_query
    return Evaluation(
        per_query={key: values[measure] for key, measure in requested.items()},
        judged=fmean(values[parsed[JUDGED_MEASURE]].values()),
        missing=missing,
        unjudged=[query for query in run if query not in judged_ids],
    )


def load_judgments(
    source: Judgments,
    level: int | None = None,
    split: str | None = None,
    *,
    columns: ColumnNames | None = None,
    label_map: LabelMap | None = None,
    encoding: str | None = None,
) -> LoadedJudgments:
    """The checked judgments, and the relevance level: `level`, or else the collection's, or else 1."""
    collection = None
    if isinstance(source, Iterator):  # It is read twice.
        source = list(source)
    if not is_collection(source, columns=columns, encoding=encoding):
        qrels = read_qrels(cast("RunSource", source), columns=columns, label_map=label_map, encoding=encoding)
    else:
        collection = load_judged(source, split=split, columns=columns, label_map=label_map, encoding=encoding)
        qrels = collection.qrels
        source = collection.name
        level = collection.relevance_level if level is None else level
    if not qrels:
        name = source if isinstance(source, str | Path) else "qrels"
        raise ResiftError(f"{name} holds no judgments. Add a grade for at least one query and passage.")
    return LoadedJudgments(validate_qrels(qrels), 1 if level is None else level, collection)


def validate_qrels(table: Qrels) -> Qrels:
    """The judgments as plain integers, without the queries that have none."""
    return {query: grades for query, grades in convert_grades(table).items() if grades}


def _format_first_ids(ids: Iterable[str]) -> str:
    return ", ".join(map(repr, list(ids)[:3])) or "empty"


def _compute_values(
    measures: set[Measure], qrels: Qrels, rankings: dict[str, list[str]]
) -> dict[Measure, dict[str, float]]:
    """Give ir_measures ranks for scores: its backends break ties differently, and one rounds to float32.

    Its time is proportional to the number of hits, so a measure gets only the hits that can affect it.
    """
    # trec_eval crashes on a query whose grades are all negative. Grade 0 gives it the same values.
    safe_qrels = {
        query: grades if max(grades.values()) >= 0 else dict.fromkeys(grades, 0)
        for query, grades in qrels.items()
    }
    values = {measure: dict.fromkeys(qrels, 0.0) for measure in measures}
    groups = defaultdict(list)
    for definition, judged_only in measures:
        groups[definition.params.get("cutoff"), judged_only].append(definition)
    for (cutoff, judged_only), definitions in groups.items():
        ranks = {
            query: dict(zip(order[: cutoff or _find_last_judged_rank(order, qrels[query])], count(0.0, -1.0)))
            for query, order in (_select_judged_hits(rankings, qrels) if judged_only else rankings).items()
            if order
        }
        for query, definition, value in ir_measures.iter_calc(definitions, safe_qrels, ranks):
            values[Measure(definition, judged_only)][query] = float(value)
    return values


def _select_judged_hits(rankings: dict[str, list[str]], qrels: Qrels) -> dict[str, list[str]]:
    """As in trec_eval, a negative grade counts as no judgment."""
    return {
        query: [passage for passage in order if qrels[query].get(passage, -1) >= 0]
        for query, order in rankings.items()
    }


def _find_last_judged_rank(order: list[str], grades: dict[str, int]) -> int:
    return max(compress(count(1), map(grades.__contains__, order)), default=1)
