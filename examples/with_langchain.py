"""Re-rank a retriever's documents in LangChain. Needs: pip install langchain-core"""

from langchain_core.documents import Document
from langchain_core.runnables import RunnableLambda, RunnablePassthrough

from resift.integrations.langchain import ResiftReranker

documents = [
    Document("The path to the tea gardens is long, steep and green."),
    Document("Steep green tea for two minutes."),
    Document("Kites need wind."),
]
retriever = RunnableLambda(lambda query: documents)  # Replace with your retriever.
reranker = ResiftReranker(top_n=2)

chain = {"documents": retriever, "query": RunnablePassthrough()} | RunnableLambda(
    lambda inputs: reranker.compress_documents(**inputs)
)
for document in chain.invoke("how long should green tea steep"):
    print(f"{document.metadata['relevance_score']:.3f} {document.page_content}")
