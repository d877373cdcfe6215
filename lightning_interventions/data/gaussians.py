"""The study's task: four equally likely Gaussians in the plane."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from lightning_interventions.reproducibility.streams import stream

CENTRES = ((-3.0, -3.0), (3.0, 3.0), (-3.0, 3.0), (3.0, -3.0))
DEVIATION = 0.8


def draw_gaussians(count: int, seed: int, split: str) -> tuple[Tensor, Tensor]:
    """Independent points and their labels, as the confidence radii assume. Each `split` has its own stream."""
    generator = stream(seed, "data", "gaussians", split)
    labels = torch.randint(len(CENTRES), (count,), generator=generator)
    return torch.tensor(CENTRES)[labels] + DEVIATION * torch.randn(count, 2, generator=generator), labels


@dataclass
class ShuffledPoints:
    """A training loader whose order depends on the seed and the epoch alone. The short batch is kept."""

    points: Tensor
    labels: Tensor
    batch_size: int
    seed: int
    epoch: int = 0

    @property
    def sampler(self) -> SimpleNamespace:
        return SimpleNamespace(set_epoch=partial(setattr, self, "epoch"))

    def __len__(self) -> int:
        return math.ceil(len(self.labels) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.labels), generator=stream(self.seed, "data", self.epoch))
        return zip(self.points[order].split(self.batch_size), self.labels[order].split(self.batch_size), strict=True)
