"""WikiPassageQA: a question's candidates are the passages of its article, in page order."""

import re
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from resift.data.collection import Split, Splits
from resift.data.corpus import Corpus
from resift.data.passages import Entry, collect_texts
from resift.data.tables.json_rows import read_json
from resift.data.tables.text import read_tsv
from resift.data.trec import Qrels, Run
from resift.errors import ResiftError
from resift.progress import log

_COLUMNS = ("QID", "Question", "DocumentID", "DocumentName", "RelevantPassages")


def read_wikipassageqa(files: Mapping[str, Path], passages_file: Path) -> Splits:
    """A passage's id is `ARTICLE-NUMBER`. Questions and judgments load even without the passages' file."""

    @cache
    def read_articles() -> dict[str, dict[str, str]]:
        articles = read_json(passages_file)
        if not isinstance(articles, dict) or not all(map(_is_article, articles.values())):
            raise ResiftError(f'{passages_file} must have the form {{"ARTICLE": {{"0": "text"}}}}.')
        return articles

    corpus = Corpus.from_stream(
        str(passages_file.absolute()),
        lambda: (
            (f"{article_id}-{number}", text, str(passages_file))
            for article_id, texts in read_articles().items()
            for number, text in texts.items()
        ),
    )

    def read_split(path: Path) -> Split:
        questions: list[Entry] = []
        qrels: Qrels = {}
        run: Run = {}
        for location, row in read_tsv(path, _COLUMNS):
            query_id, question, article_id, _, relevant_numbers = row.values()
            if query_id == "QID":
                continue
            if question == "{}":
                log.warning("%s: question %s has no text, and is left out.", location, query_id)
                continue
            numbers = re.findall(r"[^\s,]+", relevant_numbers)
            questions.append((query_id, question, location))
            qrels[query_id] = {f"{article_id}-{number}": 1 for number in numbers}
            if passages_file.exists():
                texts = read_articles().get(article_id, {})
                if missing := [number for number in numbers if number not in texts]:
                    raise ResiftError(
                        f"{location}: article {article_id} has no passage {missing[0]!r} in {passages_file}. "
                        "Take both files from one release."
                    )
                run[query_id] = {f"{article_id}-{number}": -float(number) for number in texts}
        return Split(corpus, collect_texts(questions), qrels, run or None)

    return {split: partial(read_split, path) for split, path in files.items()}


def _is_article(texts: object) -> bool:
    return isinstance(texts, dict) and all(
        number.isdecimal() and isinstance(text, str) for number, text in texts.items()
    )
