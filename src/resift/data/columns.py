"""Which column of a table has which role: the user's choice, else a known name, else an error."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import lru_cache
from typing import Any

from resift.data.options import MULTI_COLUMN_ROLES, TableOptions
from resift.errors import ResiftError

type Schema = Mapping[str, Sequence[str]]
"""For each role, patterns of normalized column names, in order of preference.

Two columns that match the same pattern are equally plausible, so the table is rejected.
"""

type RowReader = Callable[[Sequence[str]], Iterable[Mapping[str, Any]]]
"""Streams a table's rows, with at least the given columns."""

_QUERY_ID = "queryid|qid|questionid"
_PASSAGE_ID = "passageid|pid|chunkid"
_DOCUMENT_ID = "docid|documentid|corpusid|docno"
_PASSAGE = ("passage|text|contents|chunk|content|body", "abstract|document|context", "answer")
_LABEL = (
    "label|relevance|grade|relevant|isrelevant|rel|rating|isselected|clicked|target|judge?ment",
    "clicks?|click(count|(through)?rate)|ctr",
)
_RANK = ("rank|position",)
_SCORE = ("_?score",)
_PAIR: Schema = {"query_id": (_QUERY_ID, "query"), "passage_id": (_PASSAGE_ID, _DOCUMENT_ID)}

PASSAGE_SCHEMA: Schema = {
    "passage_id": ("_id", _PASSAGE_ID, f"id|{_DOCUMENT_ID}"),
    "title": ("title",),
    "passage": _PASSAGE,
}
QUERY_SCHEMA: Schema = {
    "query_id": ("_id", _QUERY_ID, "id"),
    "query": ("query|question", "text|contents", "title"),
}
QRELS_SCHEMA: Schema = {**_PAIR, "label": _LABEL, "score": _SCORE}
RUN_SCHEMA: Schema = {**_PAIR, "rank": _RANK, "score": _SCORE}
COLLECTION_SCHEMA: Schema = {
    "query_id": (_QUERY_ID,),
    "query": ("query|question|anchor",),
    "passage_id": (_PASSAGE_ID, _DOCUMENT_ID),
    "title": ("title",),
    "passage": _PASSAGE,
    "positive": ("positives?|pos", r"pos(itive)?\d+", "positive(passages|ctxs)"),
    "negative": (
        "negatives?|neg",
        r"negative\d+",
        r"(hard|easy|random)?neg(ative)?s?((text|passage|doc|ctx)s?)?\d*",
    ),
    "label": _LABEL,
    "rank": _RANK,
    "score": _SCORE,
    "split": ("split",),
}

# Several files of one command can have these roles, so an explicit name may be for another file.
_SHARED_ROLES = ("query_id", "passage_id", "title", "rank", "score")
_BEIR_KEYS = {"_id", "title", "text"}

JUDGMENT_WORDS = "labels?|relevan(t|ce|cy)|ratings?|grades?|judge?ments?"
CLICK_WORDS = "click(s|ed|through)?|ctr"
LABEL_WORDS = f"{JUDGMENT_WORDS}|{CLICK_WORDS}"
_IDENTIFIER_WORDS = "ids?|uuid|ur[li]|link|index|idx|unnamed|iter|iteration|q0"
_METADATA_WORDS = "source|category|topic|tags?|lang|language|date|author|created|updated|section|page|notes?"
_MAX_LABEL_LENGTH = 40


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """`Query ID`, `queryId` and `query_id` are all `queryid`."""
    return re.sub(r"(?<=.)[\s_-]+", "", name.strip().lower())


def has_word(name: str, pattern: str) -> bool:
    """Whether a word of a snake_case, camelCase or spaced name matches `pattern`."""
    words = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name)
    return any(re.fullmatch(pattern, word.lower()) for word in words)


def find_named_roles(names: Iterable[str], schema: Schema, options: TableOptions) -> set[str]:
    """The roles that one of `names` could have."""
    normalized = set(map(normalize_name, names))
    return {
        role
        for role, patterns in schema.items()
        if normalized & set(map(normalize_name, options.columns.get(role, ())))
        or any(re.fullmatch(pattern, name) for pattern in patterns for name in normalized)
    }


def has_essential_roles(roles: Set[str], schema: Schema) -> bool:
    """Whether `roles` identify the queries and the passages, as far as `schema` has those."""
    query_roles = {"query"} if "query" in schema else {"query_id"}
    passage_roles = {"passage", "positive"} if "passage" in schema else {"passage_id"}
    return all(group & roles or group.isdisjoint(schema) for group in (query_roles, passage_roles))


class ColumnMapping:
    """The columns of one table by role: those that `options.columns` names, then those that `schema` matches.

    `location` is the file and the line of the header.
    """

    def __init__(self, location: str, names: Sequence[str], schema: Schema, options: TableOptions) -> None:
        self.location = location
        self.names = names
        self.options = options
        # Explicit roles are assigned first, so that no pattern takes their columns.
        self.roles = {role: self._find_explicit_columns(role) for role in schema}
        for role, patterns in schema.items():
            if not self.is_explicit(role):
                self.roles[role] = self._match_columns(role, patterns)
        self.roles = {role: columns for role, columns in self.roles.items() if columns}
        if duplicates := [name for name in self.used if names.count(name) > 1]:
            raise ResiftError(f"{location}: two columns are named {duplicates[0]!r}. Rename one.")

    def __contains__(self, role: str) -> bool:
        return role in self.roles

    @property
    def used(self) -> list[str]:
        return [name for names in self.roles.values() for name in names]

    @property
    def unused(self) -> list[str]:
        used = set(self.used)
        return [name for name in self.names if name not in used]

    def is_explicit(self, role: str) -> bool:
        """Whether `options.columns` names this table's column for `role`, or states that there is none."""
        return role in self.options.columns and all(map(self._find_column, self.options.columns[role]))

    def _find_explicit_columns(self, role: str) -> list[str]:
        names = self.options.columns.get(role, ())
        if not (missing := [name for name in names if not self._find_column(name)]):
            return list(map(self._find_column, names))
        flag = f"--column {role}={missing[0]}"
        if not (self.options.is_shared and role in _SHARED_ROLES):
            raise self.make_error(f"{flag} names no column", "Use one of those names")
        self.options.warn_once(self.location, f"{flag} names no column of this file, so it does not apply.")
        return []

    def _match_columns(self, role: str, patterns: Sequence[str]) -> list[str]:
        """The unused columns that match the first matching pattern or, for a multi-column role, any."""
        groups = [
            [name for name in dict.fromkeys(self.unused) if re.fullmatch(pattern, normalize_name(name))]
            for pattern in patterns
        ]
        if role in MULTI_COLUMN_ROLES:
            return list(
                dict.fromkeys(name for group in groups for name in sorted(group, key=_parse_column_number))
            )
        matches = next(filter(None, groups), [])
        if len(matches) > 1:
            raise self.make_error(
                f"{' or '.join(map(repr, matches))} could be the {role}",
                f"Choose one, as in --column {role}={matches[0]}",
            )
        return matches

    def require_roles(self, *roles: str) -> None:
        for role in roles:
            if role not in self:
                raise self.make_error(f"no column is the {role}", f"Name it with --column {role}=NAME")

    def choose_order(self, preferred: str, other: str) -> None:
        """Keep one of `rank` and `score`: the explicit one, else `preferred`."""
        if preferred in self and other in self:
            del self.roles[
                preferred if self.is_explicit(other) and not self.is_explicit(preferred) else other
            ]

    def reject_unused(self, role: str, suspects: Sequence[str]) -> None:
        """Raise `ResiftError` if `role` is unassigned and the unused columns `suspects` could have it."""
        if suspects and role not in self and not self.is_explicit(role):
            raise self.make_error(
                f"the unused column {' or '.join(map(repr, suspects))} could be the {role}",
                f"Add --column {role}={suspects[0]} to read it, or --column {role}= if there is none",
            )

    def find_possible_labels(self, read_rows: RowReader) -> list[str]:
        """The unused columns that could hold labels, judged by name and by content."""
        query_column = (self.roles.get("query") or self.roles["query_id"])[0]
        return [name for name in self.unused if _could_be_label(name, query_column, read_rows)]

    def make_error(self, problem: str, remedy: str) -> ResiftError:
        return ResiftError(
            f"{self.location}: {problem}. The columns are {_join_names(self.names)}. {remedy}."
        )

    def log_columns(self, path: str) -> None:
        """Log the used and ignored columns once per file, unless they are BEIR's standard keys."""
        if set(self.names) <= _BEIR_KEYS and "_id" in self.names and not self.unused:
            return
        used = ", ".join(f"{role}={_join_names(names, '+')}" for role, names in self.roles.items())
        self.options.log_once(
            logging.INFO, path, f"columns used: {used}; ignored: {_join_names(self.unused) or 'none'}."
        )

    def _find_column(self, requested_name: str) -> str:
        """The column with this name, exactly or in another spelling. Empty unless exactly one matches."""
        if requested_name in self.names:
            return requested_name
        matches = [name for name in self.names if normalize_name(name) == normalize_name(requested_name)]
        return matches[0] if len(matches) == 1 else ""


def read_values(name: str, read_rows: RowReader) -> Iterator[str]:
    """The non-blank values of a column, as text."""
    cells = (row.get(name) for row in read_rows([name]))
    return (text for cell in cells if cell is not None and (text := str(cell).strip()))


def collect_values(name: str, read_rows: RowReader, max_count: int) -> set[str]:
    """The distinct results of `read_values`. Reading stops at `max_count` of them."""
    values: set[str] = set()
    for value in read_values(name, read_rows):
        values.add(value)
        if len(values) == max_count:
            break
    return values


def _could_be_label(name: str, query_column: str, read_rows: RowReader) -> bool:
    if not collect_values(name, read_rows, 1):
        return False
    if has_word(name, LABEL_WORDS):
        return True
    if has_word(name, _IDENTIFIER_WORDS) or any(
        len(value) > _MAX_LABEL_LENGTH for value in read_values(name, read_rows)
    ):
        return False
    if any(re.fullmatch(pattern, normalize_name(name)) for pattern in _PASSAGE):  # Such as SQuAD's answer.
        return all(
            re.fullmatch(r"\d|true|false|yes|no", text.lower()) for text in read_values(name, read_rows)
        )
    if not name.strip():  # A pandas index, unless its values repeat.
        return len(set(read_values(name, read_rows))) < sum(1 for _ in read_rows([query_column]))
    if not has_word(name, _METADATA_WORDS):
        return True
    # A column with the name of metadata is suspect only if it separates the passages of a query.
    query_values: dict[str, str] = {}
    return any(
        query_values.setdefault(str(row.get(query_column)), value := str(row.get(name) or "")) != value
        for row in read_rows([query_column, name])
    )


def _parse_column_number(name: str) -> int:
    """10 for `negative_10`, and 0 for a name without digits."""
    return int(re.sub(r"\D", "", name) or 0)


def _join_names(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(name if re.fullmatch(r"[\w.-]+", name) else repr(name) for name in names)
