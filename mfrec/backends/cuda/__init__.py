"""The CUDA backend: Torch owns the memory, the sorting and the reductions, and Triton is the kernel."""
