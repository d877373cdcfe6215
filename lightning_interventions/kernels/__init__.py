"""CPU kernels in strict fp32, written in Python and compiled by Numba."""
