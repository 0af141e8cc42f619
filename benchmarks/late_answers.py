"""Writes MedQuAD with 100 to 180 words of unrelated text before the first 70 words of each answer."""

import argparse
import json
import random
import shutil
from pathlib import Path

from workload import DATA_DIRECTORY, load_collection


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory

    rng = random.Random(0)
    unrelated_texts = [text for _, text in load_collection("msmarco-shallow").corpus]
    shutil.copytree(DATA_DIRECTORY / "medquad", output_directory)
    with (output_directory / "corpus.jsonl").open("w", encoding="utf-8") as file:
        for passage_id, text in load_collection("medquad").corpus:
            prefix = " ".join(rng.sample(unrelated_texts, 6)).split()[: rng.randint(100, 180)]
            print(json.dumps({"_id": passage_id, "text": " ".join(prefix + text.split()[:70])}), file=file)


if __name__ == "__main__":
    main()
