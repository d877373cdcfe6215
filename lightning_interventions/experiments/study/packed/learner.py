"""Trains a packed MLP on a Trainer, which sees each epoch as one batch.

The study's callbacks act only between epochs, and Lightning's loop would cost more than the step itself.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override

from lightning_interventions.callbacks import NoiseSchedule
from lightning_interventions.data.gaussians import ShuffledPoints
from lightning_interventions.models.learner import Learner
from lightning_interventions.models.mlp import MLP
from lightning_interventions.reproducibility.streams import stream_seed

from .network import PackedNetwork

LEVELS = 2**16


class PackedLearner(Learner):
    network: MLP

    def __init__(self, network: MLP) -> None:
        super().__init__(network)
        self.automatic_optimization = False
        self.execution = "dense"
        self._batch_size = 0
        self._packed: PackedNetwork | None = None

    def by_epoch(self, batches: Any) -> ShuffledPoints:
        """The loader to fit on, to train on `batches`."""
        self._batch_size = batches.batch_size
        return replace(batches, batch_size=len(batches.labels))

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        """The vector is filled at the first step, once the callbacks have settled the masks."""
        self._packed = None
        return torch.optim.Adam([nn.Parameter(torch.empty(0))], fused=True)

    @override
    @torch.no_grad()
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        optimizer = self.trainer.optimizers[0]
        if self._packed is None:
            self._packed = PackedNetwork(self.network)
            (vector,) = optimizer.param_groups[0]["params"]
            vector.data = self._packed.values
            vector.grad = self._packed.gradient
            self.execution = "sparse" if self._packed.is_sparse else "dense"
        packed, noise = self._packed, self._noise()
        widths = [len(units) for units in packed.hidden_units]
        points, targets = batch[0].T, functional.one_hot(batch[1], self.network.classes).T.float()
        for inputs, wanted in zip(points.split(self._batch_size, 1), targets.split(self._batch_size, 1), strict=True):
            draws = noise.draw(sum(widths), inputs.shape[1]).split_with_sizes(widths) if noise else None
            packed.differentiate(inputs.contiguous(), wanted, draws)
            optimizer.step()
        packed.unpack()

    def _noise(self) -> "QuantileNoise | None":
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, NoiseSchedule) and callback.sigma:
                return QuantileNoise(callback.sigma, stream_seed(callback.run_seed, "noise", self.current_epoch))
        return None


class QuantileNoise:
    """Independent normal draws from 16 random bits each, which choose among equally likely quantiles."""

    def __init__(self, sigma: float, seed: int) -> None:
        self._bits, self._levels = np.random.SFC64(seed), _quantiles() * np.float32(sigma)

    def draw(self, rows: int, columns: int) -> Tensor:
        count = rows * columns
        indices = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy(self._levels.take(indices, mode="wrap")).view(rows, columns)


@cache
def _quantiles() -> np.ndarray:
    return torch.special.ndtri((torch.arange(LEVELS, dtype=torch.float64) + 0.5) / LEVELS).float().numpy()
