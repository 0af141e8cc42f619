import json
import pickle
import tracemalloc

import pytest

import resift
from resift.data import query_store
from resift.data.trec import read_run
from resift.evaluation import measures
from resift.pipeline import scoring

pytest.importorskip("ir_measures")

CANDIDATE_COUNT = 200


def save_collection(directory, query_count):
    """Every candidate is a distinct passage."""
    (directory / "qrels").mkdir(parents=True)
    pairs = [
        (query, f"d{query}-{rank}", rank) for query in range(query_count) for rank in range(CANDIDATE_COUNT)
    ]
    files = {
        "corpus.jsonl": (json.dumps({"_id": key, "text": f"tea {rank % 3}"}) for _, key, rank in pairs),
        "queries.jsonl": (
            json.dumps({"_id": f"q{query}", "text": str(query)}) for query in range(query_count)
        ),
        "qrels/test.tsv": (f"q{query}\t{key}\t1" for query, key, rank in pairs if rank == 7),
        "candidates.trec": (f"q{query} Q0 {key} {rank + 1} {-rank} x" for query, key, rank in pairs),
    }
    for name, lines in files.items():
        (directory / name).write_text("\n".join(lines) + "\n")
    return directory


def test_memory_does_not_grow_with_the_number_of_pairs(tiny_model, tmp_path, monkeypatch):
    reranker = resift.Reranker(tiny_model, precision="fp32")
    # Each buffer is full at the smaller size.
    monkeypatch.setattr(query_store, "MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr(measures, "_BATCH_QUERY_COUNT", 5)
    monkeypatch.setattr(scoring, "_MAX_CHUNK_PAIRS", 1)
    monkeypatch.setattr("resift.evaluation.significance._MAX_BATCH_ELEMENTS", 1000)
    monkeypatch.setattr("resift.pipeline.passage_store.MAX_MEMORY_IDS", 1)
    peaks = {}
    for query_count in (2, 10, 40):  # The first run imports and compiles.
        data = save_collection(tmp_path / str(query_count), query_count)
        output = tmp_path / f"{query_count}.trec"
        tracemalloc.start()
        result = resift.run(data, output, model=reranker, candidates=data / "candidates.trec", depth=200)
        peaks[query_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (peaks[40] - peaks[10]) / (30 * CANDIDATE_COUNT) < 50, peaks
    assert pickle.loads(pickle.dumps(result)).run == result.run == read_run(output)
    assert read_run(result.run).record is not None
    assert isinstance(result.run, dict) and isinstance(result.first_stage, dict)
