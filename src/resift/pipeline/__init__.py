"""Retrieving, re-ranking and evaluating a collection."""
