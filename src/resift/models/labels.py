"""Which output of a classifier means relevant."""

import re

from resift.errors import ResiftError
from resift.models.checkpoint import CheckpointConfig

_POSITIVE = (
    "(is)?(relevant|relevance|related|match|matched|matching|similar|duplicate|paraphrase|equivalent"
    "|entailment|correct|answer|answerable)"
)
_POSITIVE_PATTERN = re.compile(f"{_POSITIVE}|(label|class)?1|true|yes|positive|pos")
_NEGATIVE_PATTERN = re.compile(
    f"(not|non|no|un|ir|in|dis|mis){_POSITIVE}|(label|class)?0|-1|false|no|negative|neg"
)


def get_label_names(checkpoint: CheckpointConfig, output_count: int | None) -> list[str]:
    """With no `output_count`, as many as config.json lists, else transformers' default of two."""
    id2label = checkpoint.config.get("id2label") or {}
    return [str(id2label.get(str(i), f"LABEL_{i}")) for i in range(output_count or len(id2label) or 2)]


def find_relevant_label(checkpoint: CheckpointConfig, output_count: int | None, label: str | None) -> int:
    """The index of `label`. For None: the only output, or of two outputs the one with the positive name."""
    names = get_label_names(checkpoint, output_count)
    if label in names:
        return names.index(label)
    if label is None and len(names) == 1:
        return 0
    if label is None and len(names) == 2:
        first, second = map(_get_polarity, names)
        if first != second:
            return int(second > first)
    raise ResiftError(
        f"{checkpoint.name} has the labels {', '.join(names[:20])}. "
        f"Set label= or --label to the one that means relevant; got {label!r}."
    )


def _get_polarity(name: str) -> int:
    """1 for a name that means relevant, -1 for its opposite, and 0 for an unknown name."""
    normalized = re.sub(r"[\s_]|(?<=\w)-", "", name.casefold())
    return bool(_POSITIVE_PATTERN.fullmatch(normalized)) - bool(_NEGATIVE_PATTERN.fullmatch(normalized))
