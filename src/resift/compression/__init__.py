"""Compressing a re-ranker by structured pruning and distillation.

`pipeline.compress` calls `pruning.prune_model`, and distills the result with the loop of `train`.
"""
