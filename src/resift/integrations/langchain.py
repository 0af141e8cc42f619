"""A LangChain document compressor."""

from collections.abc import Sequence

from langchain_core.callbacks import Callbacks
from langchain_core.documents import BaseDocumentCompressor, Document
from pydantic import Field

from resift.integrations.pydantic_adapter import PydanticAdapter


class ResiftReranker(PydanticAdapter, BaseDocumentCompressor, extra="forbid"):
    """Returns copies of the `top_n` best documents, with `relevance_score` in their metadata."""

    score_key: str = Field(default="score", description="The metadata key of the retriever's score.")

    def compress_documents(
        self, documents: Sequence[Document], query: str, callbacks: Callbacks | None = None
    ) -> list[Document]:
        scores = [document.metadata.get(self.score_key) for document in documents]
        return [
            documents[hit.index].model_copy(
                update={"metadata": {**documents[hit.index].metadata, "relevance_score": hit.score}}
            )
            for hit in self._rerank_texts(query, (document.page_content for document in documents), scores)
        ]
