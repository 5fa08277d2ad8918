"""The Numba and LLVM internals of the CPU kernel: compilation, cache, SIMD and raw memory."""
