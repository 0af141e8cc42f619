"""Adapters for other frameworks. Each module needs its own framework, and no other."""
