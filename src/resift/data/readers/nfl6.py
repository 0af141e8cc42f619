"""nfL6: non-factoid questions from Yahoo Answers, with no answer ids and no splits."""

from pathlib import Path

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.options import TableOptions
from resift.data.passages import Entry, collect_texts
from resift.data.records import Record
from resift.data.tables.text import TextTable
from resift.data.trec import Qrels
from resift.errors import ResiftError

_REQUIRED_KEYS = ("id", "question", "answer")
_BEST_ANSWER_GRADE = 2


def read_nfl6(path: Path) -> Splits:
    """Only the best answer is relevant. The other answers are often correct too, so they get grade 1."""
    questions: list[Entry] = []
    answer_ids: dict[str, str] = {}
    qrels: Qrels = {}
    for location, fields in TextTable(path, {}, TableOptions(), _REQUIRED_KEYS).read_rows():
        if missing := [name for name in _REQUIRED_KEYS if name not in fields]:
            raise ResiftError(f"{location}: no {missing[0]}. Each item needs: {', '.join(_REQUIRED_KEYS)}.")
        query_id, question, best_answer = map(Record(location, fields).get_text, _REQUIRED_KEYS)
        answers = fields.get("nbestanswers", [])
        if not isinstance(answers, list) or not all(isinstance(answer, str) for answer in answers):
            raise ResiftError(f"{location}: nbestanswers is {answers!r:.80}. Write a list of strings.")
        questions.append((query_id, question, location))
        for answer in sorted({best_answer, *answers}):
            passage_id = answer_ids.setdefault(answer, f"a{len(answer_ids) + 1}")
            qrels.setdefault(query_id, {})[passage_id] = _BEST_ANSWER_GRADE if answer == best_answer else 1
    corpus = Corpus.from_texts(
        str(path.absolute()), {passage_id: text for text, passage_id in answer_ids.items()}
    )
    return {
        "test": lambda: Split(corpus, collect_texts(questions), qrels, relevance_level=_BEST_ANSWER_GRADE)
    }
