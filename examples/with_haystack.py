"""Re-rank BM25's documents in a Haystack pipeline. Needs: pip install haystack-ai"""

from haystack import Document, Pipeline
from haystack.components.retrievers import InMemoryBM25Retriever
from haystack.document_stores.in_memory import InMemoryDocumentStore

from resift.integrations.haystack import ResiftReranker

store = InMemoryDocumentStore()
store.write_documents(
    [
        Document(content="The path to the tea gardens is long, steep and green."),
        Document(content="Steep green tea for two minutes."),
        Document(content="Kites need wind."),
    ]
)
pipeline = Pipeline()
pipeline.add_component("retriever", InMemoryBM25Retriever(store, top_k=100))
pipeline.add_component("reranker", ResiftReranker(top_k=2))
pipeline.connect("retriever", "reranker")

for document in pipeline.run({"query": "how long should green tea steep"})["reranker"]["documents"]:
    print(f"{document.score:.3f} {document.content}")
