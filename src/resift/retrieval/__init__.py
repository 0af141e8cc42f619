"""The first stage: a BM25 index and its text analysis."""
