"""The study, from Python, on a user's own LightningModule and loaders."""

import signal
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from lightning_interventions.errors import InterventionError

from .config import MAX_CANDIDATES, StudyConfig, defaults
from .isolation import environment_restored, stopping_at_once
from .run import study
from .tasks import Loss
from .user_task import UserTask

_COMMAND_LINE_KEYS = ("model", "widths", "depth", "data", "batch_size", "execution", "runs")


def run_study(
    model: nn.Module | Callable[[], nn.Module],
    train: Iterable[Any],
    held_out: Iterable[Any],
    *,
    out: str | PathLike[str],
    loss: Loss | None = None,
    hardware: str | dict[str, Any] = "auto",
    **keys: Any,
) -> dict[str, Any]:
    """Run or resume the study in a folder, and write its report there. The process is left as it was.

    Args:
        model: A LightningModule whose `forward` gives logits, which is copied and left as it is. Or a function
            that builds one, so that each seed has its own initial weights.
        train: A loader or a list of batches, each of which begins with the inputs and the labels.
        held_out: The same, for examples that no training or tuning has seen.
        out: The folder of the results.
        loss: For regrowth's scores, given the model and a batch; by default cross-entropy.
        hardware: "auto", "any" or "cpu", or the keys of a hardware config.
        keys: Those of `interventions study`, such as `seed=[0, 1]`, `exclude="teacher"` or
            `regrowth={"fraction": 0.2}`. The baseline trains at the module's own learning rate unless you give `lr`.

    Returns:
        What `study.json` holds.

    >>> import torch
    >>> from pytorch_lightning import LightningModule
    >>> class Classifier(LightningModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    ...
    ...     def forward(self, inputs):
    ...         return self.layers(inputs)
    ...
    ...     def training_step(self, batch, batch_idx):
    ...         return nn.functional.cross_entropy(self(batch[0]), batch[1])
    ...
    ...     def configure_optimizers(self):
    ...         return torch.optim.Adam(self.parameters(), lr=0.01)
    >>> train, held_out = ([(x, x[:, :2].argmax(1))] for x in torch.randn(2, 100, 4))
    >>> keys = {"epochs": 2, "sparsity": 0.5, "regrowth": {"epochs": 1}, "noise": None, "modulation": None}
    >>> results = run_study(Classifier, train, held_out, out="my-study", hardware="cpu", **keys)
    >>> [(each["family"], each["sparsity"]["acute"]) for each in results["candidates"]]
    [('pruned', 0.5), ('regrowth', 0.25)]
    """
    if idle := [key for key in keys if key in _COMMAND_LINE_KEYS]:
        raise InterventionError(f"{idle[0]} would have no effect on your own model and loaders.")
    devices = {"devices": 1} | ({"kind": hardware} if isinstance(hardware, str) else hardware)
    own = {"data": {"name": "own"}, "hardware": devices, "lr": None, "runs": "runs", "out": str(Path(out))}
    config, task = StudyConfig.parse(_merged(defaults() | own, keys)), UserTask(model, train, held_out, loss)
    with (
        environment_restored(),
        task.generators_restored(),
        stopping_at_once((signal.SIGTERM,)),
        config.hardware.claim().hide_gpus(),
    ):
        return study(config, task)


def _merged(usual: Any, given: Any) -> Any:
    if isinstance(usual, dict) and isinstance(given, dict):
        return usual | {key: _merged(usual.get(key), value) for key, value in given.items()}
    if isinstance(given, range) and given[MAX_CANDIDATES:]:
        raise InterventionError(f"{given} is too long: a study takes {MAX_CANDIDATES:,} candidates.")
    if isinstance(given, tuple | range | list):
        return [_merged(None, item) for item in given]
    return given.tolist() if hasattr(given, "tolist") else given  # NumPy's numbers and arrays
