"""Emitting SIMD code as LLVM IR, and compiling it for a CPU."""
