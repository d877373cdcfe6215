"""Which GPUs a run may use, and how it takes them."""
