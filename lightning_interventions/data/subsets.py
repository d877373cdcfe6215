"""Class-balanced subsets."""

import torch
from torch import Tensor

from lightning_interventions.errors import InterventionError
from lightning_interventions.reproducibility.streams import stream


def balanced_subset(labels: Tensor, size: int | None, option: str) -> Tensor:
    """`size` indices, taken from each class in turn. They are the same for every run's seed.

    `option` names the size in errors.
    """
    if size is None:
        return torch.arange(len(labels))
    classes = len(labels.unique())
    if not classes <= size <= len(labels):
        raise InterventionError(
            f"{option} must lie between {classes} (one of each class) and {len(labels)} (all of them), not {size}."
        )
    shuffled = torch.randperm(len(labels), generator=stream(0, "data", "subset"))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    turn = torch.arange(len(labels)) - torch.searchsorted(labels[by_class], labels[by_class])
    return by_class[turn.argsort(stable=True)[:size]].sort().values
