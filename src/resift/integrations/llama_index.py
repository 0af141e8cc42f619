"""A LlamaIndex node postprocessor."""

from typing import Any

from llama_index.core.callbacks import CBEventType, EventPayload
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle

from resift.errors import ResiftError
from resift.integrations.pydantic_adapter import PydanticAdapter


class ResiftReranker(PydanticAdapter, BaseNodePostprocessor, extra="forbid"):
    """Returns the `top_n` best nodes with new scores. It reads each node's `MetadataMode.EMBED` content."""

    @classmethod
    def class_name(cls) -> str:
        return "ResiftReranker"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise ResiftError("Re-ranking needs a query. Pass query_str or query_bundle.")
        query = query_bundle.query_str
        payload: dict[str, Any] = {
            EventPayload.NODES: nodes,
            EventPayload.MODEL_NAME: self.model,
            EventPayload.QUERY_STR: query,
            EventPayload.TOP_K: self.top_n,
        }
        with self.callback_manager.event(CBEventType.RERANKING, payload) as event:
            texts = (node.get_content(MetadataMode.EMBED) for node in nodes)
            hits = self._rerank_texts(query, texts, [node.score for node in nodes])
            ranked_nodes = [NodeWithScore(node=nodes[hit.index].node, score=hit.score) for hit in hits]
            event.on_end({EventPayload.NODES: ranked_nodes})
        return ranked_nodes
