"""The roles in a collection's table that depend on its other columns or on its values."""

from resift.data.columns import LABEL_WORDS, ColumnMapping, RowReader, collect_values, has_word, read_values
from resift.data.labels import resolve_clicks
from resift.data.records import parse_grade, parse_number
from resift.data.splits import canonicalize_split
from resift.progress import log

_SPLIT_WORDS = "split|set|subset|dataset|partition|fold"
_SPLIT_NAMES = {"train", "dev", "test"}
_MAX_SPLIT_COUNT = 10
_MAX_SPELLING_COUNT = 100
_ORDER_WORDS = {
    "rank": "rank|ranking|position|order|ordering|distance|dist",
    "score": "score|similarity|sim|cosine|cos|bm25|logit|probability|prob|confidence",
}
_PAIR_ROLES = ("passage_id", "title", "passage", "label", "rank", "score")


def resolve_roles(mapping: ColumnMapping, read_rows: RowReader) -> None:
    """Leave `mapping` with the roles of one shape: a passage per row, or positives and negatives.

    Raises `ResiftError` if an unused column could change the result.
    """
    mapping.require_roles("query")
    _resolve_split(mapping, read_rows)
    _resolve_shape(mapping)
    if "positive" not in mapping:
        mapping.require_roles("passage")
    negatives = [name for name in mapping.unused if has_word(name, "neg|negatives?")]
    mapping.reject_unused("negative", [name for name in negatives if not has_word(name, "ids?|scores?")])
    if "negative" in mapping:
        return
    mapping.reject_unused("label", [name for name in mapping.unused if has_word(name, LABEL_WORDS)])
    if "score" in mapping and not collect_values(mapping.roles["score"][0], read_rows, 1):
        del mapping.roles["score"]
    score_is_label = _is_score_the_label(mapping, read_rows)
    if score_is_label or not mapping.roles.keys() & {"label", "rank", "score"}:
        mapping.reject_unused("label", mapping.find_possible_labels(read_rows))
    if score_is_label:
        mapping.roles["label"] = mapping.roles.pop("score")
    if "passage" in mapping:
        _resolve_order(mapping, read_rows)
    if not mapping.roles.keys() & {"label", "rank", "score", "positive"} and not mapping.is_explicit("label"):
        log.warning("%s: no column is the label, so every row counts as relevant.", mapping.location)
    resolve_clicks(mapping)


def _resolve_shape(mapping: ColumnMapping) -> None:
    roles = mapping.roles
    if "positive" in roles and "passage" in roles:
        if mapping.is_explicit("passage") and not mapping.is_explicit("positive"):
            del roles["positive"]
        elif "negative" in roles or mapping.is_explicit("positive"):
            del roles["passage"]
        else:
            raise mapping.make_error(
                f"{roles['passage'][0]!r} or {roles['positive'][0]!r} could be the passage",
                f"Choose one, as in --column passage={roles['passage'][0]}",
            )
    if "negative" in roles and "passage" in roles:
        if "label" in roles:
            raise mapping.make_error(
                f"{roles['label'][0]!r} or {roles['negative'][0]!r} could give the grades",
                "Ignore one, with --column label= or --column negative=",
            )
        roles["positive"] = roles.pop("passage")
    if "negative" not in roles and "label" in roles and len(roles.get("positive", ())) == 1:
        roles["passage"] = roles.pop("positive")
    if "positive" in roles:
        for role in _PAIR_ROLES:
            roles.pop(role, None)


def _resolve_split(mapping: ColumnMapping, read_rows: RowReader) -> None:
    if "split" in mapping or mapping.is_explicit("split"):
        return
    suspects = []
    is_certain = True
    for name in mapping.unused:
        if len(spellings := collect_values(name, read_rows, _MAX_SPELLING_COUNT)) == _MAX_SPELLING_COUNT:
            continue
        values = set(map(str.lower, spellings))
        is_named = has_word(name, _SPLIT_WORDS)
        splits = set(map(canonicalize_split, values)) if is_named else values
        if splits & _SPLIT_NAMES and len(splits) <= _MAX_SPLIT_COUNT and (is_named or len(splits) > 1):
            suspects.append(name)
            is_certain = is_certain and is_named and splits <= _SPLIT_NAMES
    if len(suspects) == 1 and is_certain:
        mapping.roles["split"] = suspects
    mapping.reject_unused("split", suspects)


def _is_score_the_label(mapping: ColumnMapping, read_rows: RowReader) -> bool:
    """A score is a search engine's if the table has a label or a rank, or if it has non-integer values."""
    if (
        "score" not in mapping
        or mapping.roles.keys() & {"label", "rank"}
        or mapping.is_explicit("score")
        or mapping.is_explicit("label")
    ):
        return False
    return not any(
        parse_number(text) is not None and parse_grade(text, mapping.options.label_map) is None
        for text in read_values(mapping.roles["score"][0], read_rows)
    )


def _resolve_order(mapping: ColumnMapping, read_rows: RowReader) -> None:
    if "rank" in mapping and "score" in mapping:
        ranks, scores = (collect_values(mapping.roles[role][0], read_rows, 2) for role in ("rank", "score"))
        if len(ranks) == 1 < len(scores):
            mapping.choose_order("score", "rank")
        else:
            mapping.choose_order("rank", "score")
    if any(role in mapping for role in _ORDER_WORDS):
        return
    for role, words in _ORDER_WORDS.items():
        numeric_columns = [
            name
            for name in mapping.unused
            if has_word(name, words)
            and not has_word(name, "ids?")
            and any(parse_number(text) is not None for text in read_values(name, read_rows))
        ]
        mapping.reject_unused(role, numeric_columns)
