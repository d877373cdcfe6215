"""Serves decoded images to a Trainer."""

from dataclasses import replace

import torch
from pytorch_lightning import LightningDataModule
from typing_extensions import override

from lightning_interventions.reproducibility.streams import stream

from .batches import Batches
from .images import ImageData, Split

SHARE_OF_DEVICE_MEMORY = 0.25


class ImageDataModule(LightningDataModule):
    """Keeps the pixels on the Trainer's device if they take at most a quarter of it, or else streams them."""

    def __init__(self, data: ImageData, batch_size: int = 128, seed: int = 0, augment: bool = True) -> None:
        super().__init__()
        self.data = data
        self.batch_size = batch_size
        self.seed = seed
        self.augment = augment

    @override
    def train_dataloader(self) -> Batches:
        batches = replace(self._batches(self.data.train, self._device), seed=self.seed, augment=self.augment)
        if self.trainer is None:
            return batches
        return replace(batches, rank=self.trainer.global_rank, world_size=self.trainer.world_size)

    @override
    def test_dataloader(self) -> Batches:
        return self._batches(self.data.test, self._device)

    def probe_batches(self, images: int, device: torch.device) -> Batches:
        """A fixed, unaugmented sample of the training images, for calibration and diagnostics."""
        order = torch.randperm(len(self.data.train), generator=stream(self.seed, "evaluation", "probe"))
        return self._batches(self.data.train.take(order[:images]), device)

    @property
    def _device(self) -> torch.device:
        return torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device

    def _batches(self, split: Split, device: torch.device) -> Batches:
        if split.pixels.numel() <= SHARE_OF_DEVICE_MEMORY * _memory(device):
            split = Split(split.pixels.to(device), split.labels.to(device))
        mean, deviation = torch.tensor([self.data.mean, self.data.deviation], dtype=torch.float32, device=device)
        return Batches(split, self.batch_size, mean, deviation, device)


def _memory(device: torch.device) -> float:
    """The bytes that this process may use on a GPU. The CPU's pixels stay where decoding put them."""
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).total_memory * torch.cuda.get_per_process_memory_fraction(device)
