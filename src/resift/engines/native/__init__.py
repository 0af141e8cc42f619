"""The CPU engine whose kernels are generated from Python and compiled with LLVM."""
