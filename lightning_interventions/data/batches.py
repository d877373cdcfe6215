"""The loader: batches cut from decoded pixels, with no workers and no work for each image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from lightning_interventions.reproducibility.streams import stream

from .augmentation import crop_and_flip, draw_augmentations
from .images import Split

_VALUES_AT_ONCE = 2**23


@dataclass
class Batches:
    """An epoch's order and augmentation depend on the seed and the epoch alone. The short batch is kept.

    Pixels that are not on `device` are sent there a batch at a time.
    """

    split: Split
    batch_size: int
    mean: Tensor
    deviation: Tensor
    device: torch.device
    seed: int | None = None
    """None keeps the images in order."""
    crop: bool = False
    flip: bool = False
    rank: int = 0
    world_size: int = 1
    """The ranks share each batch, so that its total size stays `batch_size`."""
    epoch: int = 0

    @property
    def sampler(self) -> SimpleNamespace:
        """Lightning announces each epoch to a training loader's sampler, and inspects any other's."""
        if self.seed is None:
            raise AttributeError("sampler")
        return SimpleNamespace(set_epoch=partial(setattr, self, "epoch"))

    def __len__(self) -> int:
        return math.ceil(len(self.split) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        count, home = len(self.split), self.split.pixels.device
        order = torch.arange(count)
        if self.seed is not None:
            order = torch.randperm(count, generator=stream(self.seed, "data", self.epoch))
        draws = draw_augmentations(count, stream(self.seed or 0, "augment", self.epoch), self.crop, self.flip)
        size = self.batch_size * self._batches_at_once()
        for indices, batch_draws in zip(order.to(home).split(size), draws.to(self.device).split(size), strict=True):
            # A rank that a tiny last batch leaves out must still step, so it repeats an image.
            part = slice(self.rank % len(indices), None, self.world_size)
            pixels = self.split.pixels.index_select(0, indices[part]).to(self.device)
            if self.crop or self.flip:
                pixels = crop_and_flip(pixels, batch_draws[part])
            images, labels = normalise(pixels, self.mean, self.deviation), self.split.labels[indices[part]]
            yield from zip(images.split(self.batch_size), labels.to(self.device).split(self.batch_size), strict=True)

    def _batches_at_once(self) -> int:
        """A GPU prepares many batches in the time that the host takes to ask for one."""
        if self.split.pixels.is_cpu or self.world_size > 1:
            return 1
        return max(_VALUES_AT_ONCE // (self.batch_size * self.split.pixels.shape[1:].numel()), 1)


def normalise(pixels: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """A split's examples as a network takes them: vectors, or images by channels by rows by columns."""
    if pixels.dim() == 2:
        return (pixels - mean) / deviation
    # Along whole rows the arithmetic is vectorised, where along three channels it is not.
    rows, columns = pixels.flatten(2), pixels.shape[2]
    rows = rows.float().div_(255) if rows.dtype == torch.uint8 else rows.clone()
    mean, deviation = (each.expand(columns, -1).flatten() for each in (mean, deviation))
    return rows.sub_(mean).div_(deviation).view(pixels.shape).permute(0, 3, 1, 2)
