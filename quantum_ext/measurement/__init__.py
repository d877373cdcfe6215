"""Instruments, and the adaptive experiments that are made of them."""
