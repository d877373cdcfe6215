"""Pruning, regrowth, noise adaptation, modulation and challenge."""
