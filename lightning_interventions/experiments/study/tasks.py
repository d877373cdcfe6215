"""What a study runs on: a way to build the model, and its data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from typing_extensions import override

from lightning_interventions.data.datamodule import ImageDataModule
from lightning_interventions.data.gaussians import CENTRES, ShuffledPoints, draw_gaussians
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.study.packed.learner import PackedLearner
from lightning_interventions.models.learner import Learner
from lightning_interventions.models.mlp import MLP, WIDTHS
from lightning_interventions.models.resnet import ResNet
from lightning_interventions.reproducibility.streams import stream_seed

from .config import model_name

HELD_OUT_BATCH = 250


class Task(ABC):
    threads: int | None = None
    """The most that a candidate can put to use."""

    @abstractmethod
    def model(self, seed: int, device: torch.device) -> Any:
        """A new LightningModule, to be trained on `device`."""

    @abstractmethod
    def batches(self, seed: int, purpose: str) -> Iterable[Any]:
        """The training data. Its order depends on the arguments alone."""

    @abstractmethod
    def held_out(self, seed: int) -> Iterable[Any]: ...

    def centres(self) -> Iterable[Any] | None:
        """The classes' noise-free inputs, if the task has any."""
        return None

    def recipe(self, model: Any) -> list[Any]:
        """What decides the training and is in neither the config, the weights nor the data, as JSON values."""
        return []

    def loss(self, model: Any, batch: Any) -> Tensor:
        """For regrowth's scores."""
        return functional.cross_entropy(model(batch[0]), batch[1].long())


@dataclass
class GaussianTask(Task):
    config: Config
    threads = 1

    @override
    def model(self, seed: int, device: torch.device) -> Learner:
        network, is_tuned = MLP(widths=self.config["widths"] or WIDTHS, seed=seed), self.config["execution"] != "eager"
        if is_tuned and device.type == "cpu" and self.config["sites"] is None:
            return PackedLearner(network)
        return Learner(network, fused=is_tuned)

    @override
    def batches(self, seed: int, purpose: str) -> ShuffledPoints:
        points = draw_gaussians(self.config["data"]["train_size"], seed, "train")
        return ShuffledPoints(*points, self.config["batch_size"], stream_seed(seed, "data", purpose))

    @override
    def held_out(self, seed: int) -> list[tuple[Tensor, Tensor]]:
        points, labels = draw_gaussians(self.config["data"]["test_size"], seed, "held out")
        return list(zip(points.split(HELD_OUT_BATCH), labels.split(HELD_OUT_BATCH), strict=True))

    @override
    def centres(self) -> list[tuple[Tensor, Tensor]]:
        return [(torch.tensor(CENTRES), torch.arange(len(CENTRES)))]


@dataclass
class ImageTask(Task):
    config: Config
    source: ImageDataModule

    @override
    def model(self, seed: int, device: torch.device) -> Learner:
        config, data, is_tuned = self.config, self.source.data, self.config["execution"] != "eager"
        if model_name(config) == "mlp":
            inputs = data.channels * data.size**2
            return Learner(MLP(inputs, len(data.classes), config["widths"] or WIDTHS, seed), fused=is_tuned)
        network: Any = ResNet(config["depth"] or 20, len(data.classes), data.channels, seed)
        if is_tuned and device.type == "cpu":
            network.to(memory_format=torch.channels_last)
        return Learner(network, fused=is_tuned)

    @override
    def batches(self, seed: int, purpose: str) -> Iterable[Any]:
        return replace(self.source.train_dataloader(), seed=stream_seed(seed, "data", purpose))

    @override
    def held_out(self, seed: int) -> Iterable[Any]:
        return self.source.test_dataloader()
