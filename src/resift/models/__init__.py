"""Checkpoints, text to tokens, and each architecture written once."""
