"""Sampling training sets from a collection. This package does not import PyTorch."""
