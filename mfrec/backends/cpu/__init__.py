"""The Numba backend: lock-free threads and explicit SIMD."""
