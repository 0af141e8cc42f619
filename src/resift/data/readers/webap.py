"""WebAP: graded answer passages in web pages. Negatives are segmented from the text between them."""

import random
import statistics
from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.lines import open_bytes
from resift.data.passages import Entry, collect_texts
from resift.data.tables.json_rows import read_json
from resift.data.trec import Qrels
from resift.errors import ResiftError
from resift.progress import log

Negatives = Literal["normal", "empirical", "uniform"]

_GRADES = {"NONE": 0, "FAIR": 1, "GOOD": 2, "EXCEL": 3, "PERFECT": 4}


class _Block(NamedTuple):
    """A run of sentences in a page that has one grade."""

    query_id: str
    block_id: str
    grade: int
    text: str


def read_webap(path: Path, negatives: Negatives, seed: int) -> Splits:
    """A query's candidates are all the passages of its pages, in page order."""
    queries = _read_queries(path.with_name("gov2.query.json"))
    blocks = list(_read_blocks(path))
    if not (answered_ids := {block.query_id for block in blocks if block.grade}):
        raise ResiftError(f"{path} marks no passage FAIR or better. Use WebAP's grade.trectext_patched.")
    if unanswered_ids := sorted(queries.keys() - answered_ids):
        log.warning("%s has no answer to queries %s, which are left out.", path, ", ".join(unanswered_ids))
    answer_lengths = [len(block.text.split()) for block in blocks if block.grade]
    min_length = min(answer_lengths)
    lengths = _sample_lengths(negatives, answer_lengths, random.Random(seed))
    entries: list[Entry] = []
    qrels: Qrels = {}
    for query_id, block_id, grade, text in blocks:
        if query_id in answered_ids:
            for index, segment in enumerate(
                [text] if grade else _segment_words(text.split(), lengths, min_length)
            ):
                entries.append((f"{block_id}-{index}", segment, str(path)))
                qrels.setdefault(query_id, {})[f"{block_id}-{index}"] = grade
    log.info("Negative lengths: %s. A remainder of under %d words is left out.", negatives, min_length)
    run = {
        query_id: {passage_id: -float(index) for index, passage_id in enumerate(grades)}
        for query_id, grades in qrels.items()
    }
    corpus = Corpus.from_texts(str(path.absolute()), collect_texts(entries))
    return {"test": lambda: Split(corpus, queries, qrels, run)}


def _sample_lengths(distribution: Negatives, answer_lengths: list[int], rng: random.Random) -> Iterator[int]:
    """An infinite stream of negative lengths in words, none below the shortest answer's."""
    mean = statistics.fmean(answer_lengths)
    deviation = statistics.pstdev(answer_lengths)
    min_length = min(answer_lengths)
    max_length = max(answer_lengths)
    samplers: dict[str, Callable[[], int]] = {
        "normal": lambda: round(rng.normalvariate(mean, deviation)),
        "empirical": lambda: rng.choice(answer_lengths),
        "uniform": lambda: rng.randint(min_length, max_length),
    }
    if distribution not in samplers:
        raise ResiftError(f"negatives={distribution!r} is unknown. Use one of: {', '.join(samplers)}.")
    return (length for sample in repeat(samplers[distribution]) if (length := sample()) >= min_length)


def _segment_words(words: list[str], lengths: Iterator[int], min_length: int) -> Iterator[str]:
    """A remainder under `min_length` is dropped, because its length would reveal its label."""
    start = 0
    while len(words) - start >= min_length:
        end = start + next(lengths)
        yield " ".join(words[start:end])
        start = end


def _read_queries(path: Path) -> dict[str, str]:
    try:
        return collect_texts(
            (query["number"], query["text"], str(path)) for query in read_json(path)["queries"]
        )
    except KeyError, TypeError, AttributeError:
        raise ResiftError(f'{path} must have the form {{"queries": [{{"number", "text"}}]}}.') from None


def _read_blocks(path: Path) -> Iterator[_Block]:
    try:
        with open_bytes(path) as file:
            for _, element in ElementTree.iterparse(file):
                if element.tag == "DOC":
                    yield from _parse_page(element, path)
                    element.clear()
    except ElementTree.ParseError as error:
        raise ResiftError(f"{path} is not XML ({error}). Use WebAP's grade.trectext_patched.") from None


def _parse_page(page: ElementTree.Element, path: Path) -> Iterator[_Block]:
    page_id, query_id = (page.findtext(tag, "").strip() for tag in ("DOCNO", "TARGET_QID"))
    if not page_id or not query_id:
        raise ResiftError(f"{path}: the page {page_id!r} lacks a DOCNO or a TARGET_QID. Add both.")
    for index, block in enumerate(page.iterfind("TEXT/*")):
        if block.tag not in _GRADES:
            raise ResiftError(
                f"{path}: {page_id} has the grade {block.tag}. Use one of: {', '.join(_GRADES)}."
            )
        if words := " ".join(block.itertext()).split():
            yield _Block(query_id, f"{page_id}-{index}", _GRADES[block.tag], " ".join(words))
