"""The study, from Python, on a user's own LightningModule and loaders."""

from collections.abc import Callable, Iterable, Iterator, Sized
from copy import deepcopy
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.reproducibility.streams import stream_seed

from .candidates import defaults
from .config import check_study
from .fingerprint import recipe
from .run import study
from .tasks import Task

_COMMAND_LINE_KEYS = ("model", "widths", "depth", "data", "batch_size", "execution", "runs")


def run_study(
    model: nn.Module | Callable[[], nn.Module],
    train: Iterable[Any],
    held_out: Iterable[Any],
    *,
    out: str | PathLike[str],
    loss: Callable[[Any, Any], Tensor] | None = None,
    hardware: str | Config = "auto",
    **keys: Any,
) -> dict[str, Any]:
    """Run or resume the study in the folder `out`, write its report, and return what `study.json` holds.

    Args:
        model: A LightningModule whose `forward` gives logits, which is copied and left as it is. Or a function
            that builds one, so that each seed has its own initial weights.
        train: A loader of batches that begin with the inputs and the labels.
        held_out: The same, for examples that no training or tuning has seen.
        loss: For regrowth's scores, given the model and a batch; by default cross-entropy.
        hardware: "auto", "any" or "cpu", or the keys of a hardware config.
        keys: Those of `interventions study`, such as `seed=[0, 1]` or `regrowth={"fraction": 0.2}`. The baseline
            trains at the module's own rate unless you give `lr`.
    """
    if idle := [key for key in keys if key in _COMMAND_LINE_KEYS]:
        raise InterventionError(f"{idle[0]} would have no effect on your own model and loaders.")
    devices = {"devices": 1} | ({"kind": hardware} if isinstance(hardware, str) else hardware)
    own = {"data": {"name": "own"}, "hardware": devices, "lr": None, "runs": "runs", "out": str(Path(out))}
    config = _merged(defaults() | own, keys)
    check_study(config)
    if getattr(train, "dataset", train) is getattr(held_out, "dataset", held_out) and not _has_own_subset(held_out):
        raise InterventionError("`held_out` is the training data, on which no radius or certificate holds.")
    (trained_on, rows), (measured_on, other_rows) = _rows(train), _rows(held_out)
    if trained_on is measured_on and (shared := len(rows & other_rows)):
        raise InterventionError(
            f"`held_out` has {shared:,} training examples, on which no radius or certificate holds."
        )
    for name, loader in (("train", train), ("held_out", held_out)):
        if isinstance(loader, Iterator) or not isinstance(loader, Iterable):
            raise InterventionError(f"`{name}` must be a loader or a list, which can be read many times.")
        if getattr(loader, "persistent_workers", False):
            raise InterventionError(
                f"`{name}` has persistent workers, whose random state would pass from one candidate to the next: "
                "set persistent_workers=False."
            )
    saved = [(generator, generator.get_state()) for loader in (train, held_out) for generator in _generators(loader)]
    try:
        return study(config, UserTask(model, train, held_out, loss))[0]
    finally:
        for generator, state in saved:
            generator.set_state(state)


@dataclass
class UserTask(Task):
    source: nn.Module | Callable[[], nn.Module]
    train: Iterable[Any]
    test: Iterable[Any]
    own_loss: Callable[[Any, Any], Tensor] | None

    @override
    def model(self, seed: int, device: torch.device) -> Any:
        # A function's result is copied too, since it may return the same object each time.
        model = deepcopy(self.source if isinstance(self.source, nn.Module) else self.source())
        if not hasattr(model, "training_step"):
            raise InterventionError(f"The model must be a LightningModule, not a {type(model).__name__}.")
        return model if model.training else model.train()  # a part that was frozen in evaluation mode stays so

    @override
    def batches(self, seed: int, purpose: str) -> Iterable[Any]:
        train: Any = self.train
        if isinstance(self.train, list | tuple):  # Lightning would read each batch as a loader of its own
            return DataLoader(train, batch_size=None)
        return _reseeded(train, seed, purpose)

    @override
    def held_out(self, seed: int) -> Iterable[Any]:
        return _reseeded(self.test, seed, "held out")

    @override
    def recipe(self, model: Any) -> list[Any]:
        return recipe(model, self.own_loss)

    @override
    def loss(self, model: Any, batch: Any) -> Tensor:
        return (self.own_loss or super().loss)(model, batch)


def _has_own_subset(loader: Any) -> bool:
    """Two loaders may split one dataset between them by their samplers."""
    return isinstance(loader, DataLoader) and (
        loader.batch_size is None or type(loader.sampler) not in (RandomSampler, SequentialSampler)
    )


def _rows(loader: Any) -> tuple[Any, set[int]]:
    """The dataset under a loader's subsets, and the rows of it that the loader is known to read."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, Sized):
        return loader, set()
    data: Any = loader.dataset
    rows: Any = getattr(loader.sampler, "indices", ()) if _has_own_subset(loader) else range(len(data))
    while isinstance(data, Subset):
        data, rows = data.dataset, [data.indices[row] for row in rows]
    return data, set(map(int, rows))


def _generators(loader: Any) -> list[torch.Generator]:
    samplers = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    found = (getattr(owner, "generator", None) for owner in (loader, *samplers))
    return [each for each in found if isinstance(each, torch.Generator)]


def _reseeded(loader: Iterable[Any], seed: int, purpose: str) -> Iterable[Any]:
    for generator in _generators(loader):
        generator.manual_seed(stream_seed(seed, "data", purpose))
    return loader


def _merged(usual: Any, given: Any) -> Any:
    if isinstance(usual, dict) and isinstance(given, dict):
        return usual | {key: _merged(usual.get(key), value) for key, value in given.items()}
    if isinstance(given, tuple | range | list):
        return [_merged(None, item) for item in given]
    return given.tolist() if hasattr(given, "tolist") else given  # NumPy's numbers and arrays
