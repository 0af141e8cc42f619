"""The request and reply formats of the Cohere, Jina, vLLM, infinity and TEI APIs."""
