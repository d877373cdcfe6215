"""Kernels written in Python. Numba compiles the CPU's, which are in strict fp32, and Triton those in `gpu`."""
