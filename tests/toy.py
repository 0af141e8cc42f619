"""A collection that a tiny model learns in seconds: a relevant passage holds the word "safe"."""

import json
import random

from tiny import WORDS

FILLER = [word for word in WORDS if word not in ("safe", "the", "a", "of", "is")]
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "classifier_dropout": 0}
"""The settings of a BERT with no dropout."""


def save_toy_collection(directory, sizes=None, positives=1, words=5, judged=True, others=7):
    """Each query has `positives` passages that end in "safe", and `others`. All start with its number."""
    rng = random.Random(0)
    (directory / "qrels").mkdir(parents=True)
    corpus = []
    queries = []
    for split, size in (sizes or {"train": 40, "dev": 12, "test": 12}).items():
        lines = ["query-id\tcorpus-id\tscore"]
        for _ in range(size):
            number = str(100 + len(queries))
            queries.append({"_id": f"q{number}", "text": f"{number} code"})
            for index in range(positives + others):
                text = [number, *rng.choices(FILLER, k=words), "safe" if index < positives else "lamp"]
                corpus.append({"_id": f"{rng.getrandbits(40):x}", "text": " ".join(text)})
                if index < positives:
                    lines.append(f"q{number}\t{corpus[-1]['_id']}\t1")
        if judged:
            (directory / "qrels" / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    for name, rows in (("corpus", corpus), ("queries", queries)):
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory
