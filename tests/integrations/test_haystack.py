import pytest
from haystack import Document, Pipeline
from haystack.components.rankers import LostInTheMiddleRanker

from resift.integrations.haystack import ResiftReranker

TEXTS = ["red kite", "green tea", None, "salt"]
DOCUMENTS = [Document(id=str(number), content=text, score=9.0) for number, text in enumerate(TEXTS)]


def test_in_a_pipeline_that_was_saved_and_loaded(adapter_kwargs, reranker):
    pipeline = Pipeline()
    pipeline.add_component("ranker", ResiftReranker(**adapter_kwargs, top_k=3))
    pipeline = Pipeline.loads(pipeline.dumps(), allowed_modules=["resift.integrations.haystack"])

    def run_pipeline(**inputs):
        documents = pipeline.run({"query": "tea", "documents": DOCUMENTS, **inputs})["ranker"]["documents"]
        return [(int(document.id), document.score) for document in documents]

    expected = [
        (hit.index, pytest.approx(hit.score)) for hit in reranker.rerank("tea", [t or "" for t in TEXTS])
    ]
    assert (run_pipeline(), run_pipeline(top_k=4), run_pipeline(documents=[])) == (expected[:3], expected, [])


def test_it_runs_without_warm_up_and_does_not_mutate_its_input(adapter_kwargs):
    assert len(ResiftReranker(**adapter_kwargs).run("tea", DOCUMENTS)["documents"]) == 4
    assert {document.score for document in DOCUMENTS} == {9.0}


def test_a_document_from_two_retrievers_is_returned_once(adapter_kwargs):
    duplicates = [Document(id="1", content="green tea", score=s, meta={"s": s}) for s in (None, 12.0, 3.0)]
    documents = [*DOCUMENTS, *duplicates]
    ranked = ResiftReranker(**adapter_kwargs).run("tea", documents)["documents"]
    expected = LostInTheMiddleRanker().run([d for d in documents if d.content])["documents"]
    assert len(ranked) == 4
    assert {d.id: d.meta for d in ranked if d.content} == {d.id: d.meta for d in expected}


def test_a_component_saved_without_the_cascade_field_loads(adapter_kwargs):
    data = {
        "type": "resift.integrations.haystack.ResiftReranker",
        "init_parameters": adapter_kwargs | {"top_k": 2},
    }
    assert len(ResiftReranker.from_dict(data).run("tea", DOCUMENTS)["documents"]) == 2
