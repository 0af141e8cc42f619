import json
from pathlib import Path

import pytest
from pdf_files import make_page, make_pdf
from tuned_model import save_tuned_copy

import resift
from resift import Reranker, ResiftError
from resift.pipeline.demo import COLLECTION


@pytest.fixture(scope="module")
def reranker(tiny_model):
    return Reranker(tiny_model, precision="fp32")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = Path("notes")
    directory.mkdir()
    (directory / "tea.md").write_text(
        "# Tea\n\n## Green\n\nSteep it by the red lamp.\n\n## Black\n\nBoil it.\n"
    )
    (directory / "kite.html").write_text("<title>Birds</title><h2 id=kite>Kite</h2><p>The red kite.")
    (directory / "stone.pdf").write_bytes(
        make_pdf(make_page((9, 0, "Salt.")), make_page((9, 0, "A red stone.")))
    )
    (directory / "broken.pdf").write_text("red")
    return directory


def test_hits_have_their_sources_and_the_models_scores(notes, reranker):
    result = resift.search(notes, "red", model=reranker)
    assert {hit.location: (hit.title, hit.text) for hit in result} == {
        "notes/tea.md:5": ("Tea > Green", "Steep it by the red lamp."),
        "notes/kite.html#kite": ("Birds > Kite", "The red kite."),
        "notes/stone.pdf#page=2": ("stone", "A red stone."),
    }
    expected = reranker.logits([("red", f"{hit.title} {hit.text}") for hit in result])
    assert [hit.logit for hit in result] == pytest.approx(sorted(expected, reverse=True), abs=1e-5)
    assert [hit.logit for hit in result] == pytest.approx(expected, abs=1e-5)
    assert all(hit.span == (0, len(hit.text)) for hit in result)
    assert list(result.unreadable_files) == ["notes/broken.pdf"]
    assert resift.search(notes, "red", 1, model=reranker)[0].id == result[0].id
    assert (
        len(resift.search(notes, "red", model=reranker, min_score=(result[1].score + result[2].score) / 2))
        == 2
    )


def test_a_heading_finds_its_section_in_a_single_file(notes, reranker):
    [hit] = resift.search(notes / "tea.md", "black", model=reranker)
    assert (hit.file, Path(hit.file).read_text()[hit.offset :]) == ("notes/tea.md", "Boil it.\n")


def test_a_collection_gives_the_ranking_of_run(reranker):
    collection = resift.load(COLLECTION)
    query_id, query = next(iter(collection.queries.items()))
    expected = resift.run(collection.select_queries([query_id]), model=reranker, depth=30).run[query_id]
    result = resift.search(COLLECTION, query, 30, model=reranker)
    assert {hit.id: hit.logit for hit in result} == pytest.approx(expected, abs=1e-5)
    by_first_stage = sorted(result, key=lambda hit: hit.first_stage_rank)
    assert [(hit.id, hit.first_stage_score) for hit in by_first_stage] == list(
        resift.retrieve(collection, 30)[query_id].items()
    )


def test_a_tuned_model_applies_its_depth_fusion_and_threshold(reranker, tmp_path):
    query = "how long to steep green tea in the water"
    first_stage = resift.search(COLLECTION, query, 6, model=reranker, depth=0)
    assert [(hit.first_stage_rank, hit.score) for hit in first_stage] == [
        (rank, None) for rank in range(1, 7)
    ]
    expected = reranker.rerank(
        query,
        [hit.text for hit in first_stage],
        first_stage_scores=[hit.first_stage_score for hit in first_stage],
        depth=4,
        fuse_weight=0.5,
    )
    min_score = (expected[2].score + expected[3].score) / 2
    save_tuned_copy(reranker, tmp_path / "tuned", depth=4, fuse_weight=0.5, min_score=min_score)
    tuned = Reranker(tmp_path / "tuned", precision="fp32")
    result = resift.search(COLLECTION, query, 6, model=tuned)
    assert {hit.text: hit.logit for hit in result} == pytest.approx(
        {hit.text: hit.logit for hit in expected[:3]}
    )
    overridden = resift.search(COLLECTION, query, 6, model=tuned, depth=5, min_score=0)
    assert [hit.score is not None for hit in overridden] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("name", "content", "expected_id"),
    [
        ("passages.csv", "text\nsalt\nred kite\n", "3"),
        ("corpus.jsonl", json.dumps({"_id": "a", "text": "red kite"}), "a"),
        ("pairs.csv", "query,passage_id,passage,label\nbird,b,red kite,1\n", "b"),
    ],
)
def test_a_table_is_a_corpus(tmp_path, reranker, name, content, expected_id):
    (tmp_path / name).write_text(content)
    [hit] = resift.search(tmp_path / name, "kites", model=reranker)
    assert (hit.location, hit.text, hit.file) == (expected_id, "red kite", None)


def test_no_match_is_an_empty_result_with_a_note(notes, reranker, caplog):
    assert resift.search(notes, "zzzz", model=reranker).hits == []
    assert "No passage contains" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"query": " "}, "query=' '"),
        ({"query": ["red"]}, "must be a string"),
        ({"top_k": 0}, "top_k=0"),
        ({"depth": -1}, "depth=-1"),
        ({"language": "english"}, "language='english'"),
        ({"source": "./absent"}, "absent is not a file or directory"),
    ],
)
def test_invalid_arguments(notes, reranker, arguments, message):
    with pytest.raises(ResiftError, match=message):
        resift.search(**{"source": notes, "query": "red", "model": reranker} | arguments)
