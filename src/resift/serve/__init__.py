"""An HTTP server for the re-ranking APIs of Cohere, Jina, vLLM and TEI."""
