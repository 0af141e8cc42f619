"""Distributing work over any `concurrent.futures.Executor`, with no shared disk."""
