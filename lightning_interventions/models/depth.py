"""The depths that a CIFAR ResNet can have. Kept apart from torch, so that a bad one is refused at once."""

from lightning_interventions.errors import InterventionError


def blocks_per_stage(depth: object) -> int:
    if type(depth) is not int or depth < 8 or depth % 6 != 2:
        raise InterventionError(f"depth must be 6n+2 (8, 14, 20, 26, 32, 44, 56, 110, ...), not {depth!r}.")
    return (depth - 2) // 6
