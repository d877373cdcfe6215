"""The controller as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_interventions.machine_repair.cases import Case
from lightning_interventions.reproducibility.streams import stream

from .controller import Controller
from .gates import Gate, require_passed
from .scoring import evidence

MIN_PROBABILITY = 1e-6


class ControllerModule(LightningModule):
    """Fits `controller` to the solver's verdicts on `cases`, and refuses to unless all of `gates` have passed.

    A row's target is uniform over the values that its repairs take. It follows from the declarations and the traces,
    so the hidden machine plays no part in a fit.
    """

    def __init__(
        self,
        controller: Controller,
        cases: Sequence[Case],
        gates: Sequence[Gate],
        batch_size: int = 8,
        lr: float = 0.01,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.controller = controller
        self.cases, self.gates, self.batch_size, self.lr, self.seed = cases, gates, batch_size, lr, seed

    @override
    def setup(self, stage: str) -> None:
        require_passed(self.gates)

    @override
    def train_dataloader(self) -> DataLoader:
        numbers: Any = range(len(self.cases))
        return DataLoader(numbers, self.batch_size, shuffle=True, generator=stream(self.seed, "data", "order"))

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        cases = [self.cases[number] for number in batch.tolist()]
        rows = self.controller(*evidence(cases, device=self.device)).rows.flatten(1, 2)
        candidates = torch.from_numpy(np.stack([case.candidates for case in cases])).to(rows)
        targets = candidates / candidates.sum(-1, keepdim=True)
        loss = -(targets * (rows + MIN_PROBABILITY).log()).sum() / len(cases)
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=len(cases))
        return loss

    @override
    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        warm_up = steps // 20 + 1
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
