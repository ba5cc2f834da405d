"""Compute kernels. `cpu` (Numba) and `gpu` (Triton) share file names and launcher signatures."""
