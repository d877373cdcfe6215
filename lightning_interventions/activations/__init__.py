"""Noise and modulation at a model's activations. Nothing here needs a Trainer."""
