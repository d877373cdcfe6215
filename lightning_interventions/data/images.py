"""A decoded image set."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_interventions.reproducibility.digest import digest

CHUNK_BYTES = 2**24


@dataclass(frozen=True)
class Split:
    pixels: Tensor
    """uint8: images by rows by columns by channels."""
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, indices: Tensor) -> "Split":
        return Split(self.pixels[indices], self.labels[indices])


@dataclass(frozen=True)
class ImageData:
    train: Split
    test: Split
    classes: list[str]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def size(self) -> int:
        return self.train.pixels.shape[1]

    @property
    def channels(self) -> int:
        return self.train.pixels.shape[3]

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.train.pixels, self.train.labels, self.test.pixels, self.test.labels])


def channel_statistics(pixels: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, on a scale of 0 to 1. A constant channel gets deviation 1."""
    levels = torch.arange(256, dtype=torch.float64) / 255
    counts = torch.zeros(pixels.shape[-1], 256, dtype=torch.float64)
    for chunk in pixels.flatten(0, 2).split(CHUNK_BYTES):
        counts += torch.stack([torch.bincount(channel, minlength=256) for channel in chunk.T])
    shares = counts / counts.sum(1, keepdim=True)
    mean = (shares * levels).sum(1)
    deviation = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt()
    return tuple(mean.tolist()), tuple(torch.where(deviation > 0, deviation, 1.0).tolist())
