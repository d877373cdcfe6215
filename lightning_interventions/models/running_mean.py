"""An epoch's mean loss or accuracy."""

from torch import Tensor
from torchmetrics import MeanMetric
from typing_extensions import override


class RunningMean(MeanMetric):
    """It does not check for NaN, which would make every step wait for the GPU, and would hide a divergence."""

    @override
    def update(self, total: Tensor, count: int) -> None:  # type: ignore[override]
        self.mean_value += total
        self.weight += count
