"""Kernels in which SIMD lanes are tokens.

A tile is `Target.tile_size` consecutive tokens, stored as [channels, tile_size]. In that layout norms,
softmax and per-token quantization need no horizontal reduction, and a token's result does not depend on its
lane or on its neighbors. After pooling, the lanes of a tile are sequences.
"""
