"""Re-rank a query engine's nodes in LlamaIndex. Needs: pip install llama-index-core"""

from llama_index.core import SummaryIndex
from llama_index.core.llms import MockLLM
from llama_index.core.schema import TextNode

from resift.integrations.llama_index import ResiftReranker

nodes = [
    TextNode(text="The path to the tea gardens is long, steep and green."),
    TextNode(text="Steep green tea for two minutes."),
    TextNode(text="Kites need wind."),
]
# Replace with your index and language model.
engine = SummaryIndex(nodes).as_query_engine(llm=MockLLM(), node_postprocessors=[ResiftReranker(top_n=2)])

for node in engine.query("how long should green tea steep").source_nodes:
    print(f"{node.score:.3f} {node.text}")
