"""Reading checkpoints safely, and the masks and modulation that they hold."""
