"""A GPU's kernels, written in Triton. None uses atomic additions, so each gives the same bits on every call."""
