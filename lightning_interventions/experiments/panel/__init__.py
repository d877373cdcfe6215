"""The protocol's panel of 60 runs, and its gate. Nothing here imports torch."""
