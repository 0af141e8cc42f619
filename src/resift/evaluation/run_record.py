"""The record beside a run, `RUN.json`, and what evaluation needs from it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from resift.data.trec import Qrels, RunSource
from resift.errors import ResiftError
from resift.format_version import check_format_version
from resift.hashing import stable_hash
from resift.outputs import OutputKind
from resift.progress import log

RECORD_VERSION = 1

_SYSTEM_SETTINGS = ("split", "candidates", "language", "depth", "fuse_weight", "cascade", "min_score")
_SYSTEM_MODEL_SETTINGS = ("fingerprint", "label", "max_length", "long")


@dataclass(frozen=True)
class RunRecord:
    """How a run was made, as far as that affects a fair comparison."""

    precision: str
    relative_error: float
    """The precision's mean logit error, as a fraction of the logits' standard deviation."""
    system_key: str
    """Equal for runs with the same weights and settings, whatever their precision."""
    seen_queries: frozenset[str] | None
    """The ids of the queries that trained or tuned this system. None means all: 0.1.0 stored no ids."""
    milliseconds_per_query: float | None = None
    """The mean scoring time."""

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        settings = content["settings"]
        model = settings["model"]
        tuning = content["tuning"] or {}
        seen_queries = frozenset(content.get("seen_queries", ()))
        if tuning.get("source") == "held-out" and tuning.get(
            "chose_weight", settings["fuse_weight"] is not None
        ):
            seen_queries |= frozenset(tuning["queries"])
        system_key = stable_hash(
            [settings.get(name) for name in _SYSTEM_SETTINGS],
            [model[name] for name in _SYSTEM_MODEL_SETTINGS],
            [model.get("prompt"), model.get("instruction")],
        )
        are_all_seen = content.get("seen") and "seen_queries" not in content
        work = content["work"]
        return cls(
            model["precision"],
            model["error_share"],
            system_key,
            None if are_all_seen else seen_queries,
            1000 * work["seconds"] / work["queries"] if work.get("queries") else None,
        )


class RecordedRun(dict[str, dict[str, float]]):
    """A run in memory that carries its record, as a run file has one beside it."""

    record: RunRecord | None = None


def get_record_path(run_path: str | Path) -> Path:
    return Path(f"{run_path}.json")


def _is_record(path: Path) -> bool:
    match json.loads(path.read_bytes()):
        case {"resift": str(), "version": int(), "settings": {"model": dict()}, "work": dict()}:
            return True
    return False


RUN_RECORD = OutputKind("run record", _is_record)


def find_record(run: RunSource) -> RunRecord | None:
    """The record of a run that `resift.run` returned or wrote. None for any other run."""
    if not isinstance(run, str | Path):
        return run.record if isinstance(run, RecordedRun) else None
    path = get_record_path(run)
    if not path.is_file() or not RUN_RECORD.matches(path):
        return None
    content = json.loads(path.read_bytes())
    check_format_version(content["version"], RECORD_VERSION, path)
    try:
        return RunRecord.from_dict(content)
    except (KeyError, TypeError, AttributeError) as error:
        raise ResiftError(
            f"{path} is damaged ({error!r}). Make the run again, or remove this file."
        ) from None


def list_seen_queries(qrels: Qrels, records: Iterable[RunRecord | None]) -> list[str]:
    """The judged queries that any of the runs' systems was trained or tuned on."""
    id_sets = [record.seen_queries for record in records if record]
    return [query_id for query_id in qrels if any(ids is None or query_id in ids for ids in id_sets)]


def exclude_seen_queries(qrels: Qrels, records: Iterable[RunRecord | None]) -> Qrels:
    """The judgments without those queries. At least one query must remain."""
    seen_ids = set(list_seen_queries(qrels, records))
    if not seen_ids:
        return qrels
    if len(seen_ids) == len(qrels):
        raise ResiftError(
            f"No measures and no verdict: a run's model was trained or tuned on all {len(qrels):,} judged "
            "queries. Evaluate on other queries, or add --include-seen to measure these anyway."
        )
    log.warning(
        "%d of %d judged queries are excluded: a run's model was trained or tuned on them.",
        len(seen_ids),
        len(qrels),
    )
    return {query_id: grades for query_id, grades in qrels.items() if query_id not in seen_ids}
