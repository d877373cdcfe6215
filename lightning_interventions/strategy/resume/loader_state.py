"""What a group of loaders draws from and keeps: generators, samplers, workers and `state_dict`s."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypedDict

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_interventions._compat.loops import Loops
from lightning_interventions.reproducibility.preserve import preserve_random_state, random_state, set_random_state


class Build(TypedDict):
    """What `train_dataloader` or `val_dataloader` could go by when Lightning called it."""

    epoch: int
    random: dict[str, Any] | None


def build_now(trainer: Any) -> Build:
    return Build(epoch=trainer.current_epoch, random=random_state())


@contextmanager
def as_when_built(build: Build, trainer: Any, loops: Loops) -> Iterator[None]:
    epoch = trainer.current_epoch
    loops.set_current_epoch(build["epoch"])
    try:
        with preserve_random_state():
            if build["random"] is not None:
                set_random_state(build["random"])
            yield
    finally:
        loops.set_current_epoch(epoch)


class LoaderGroup:
    def __init__(self, loaders: list[Any]) -> None:
        self.loaders = loaders
        self.samplers = _distinct(sampler for loader in loaders for sampler in _samplers(loader))
        self.seeded_samplers = [sampler for sampler in self.samplers if isinstance(sampler, DistributedSampler)]
        found = (getattr(owner, "generator", None) for loader in loaders for owner in (loader, *_samplers(loader)))
        self.generators = _distinct(each for each in found if isinstance(each, torch.Generator))
        datasets = (getattr(loader, "dataset", loader) for loader in loaders)
        self._told_epochs = [each for each in datasets if hasattr(each, "set_epoch") and hasattr(each, "epoch")]
        self.persistent = [loader for loader in loaders if getattr(loader, "persistent_workers", False)]
        self.stateful = _distinct(
            owner for loader in loaders for owner in ([loader] if _has_state(loader) else _stateful_parts(loader))
        )
        """What holds the loaders' position: each loader with a `state_dict`, and the others' datasets and samplers."""
        self.changeable = _distinct(part for loader in loaders for part in _stateful_parts(loader))
        """What a hook may change between epochs."""
        self.can_place_itself = all(
            # A worker's copy of a dataset moves on, and this process's does not.
            _has_state(loader) or (_stateful_parts(loader) and getattr(loader, "num_workers", 0) == 0)
            for loader in loaders
        )

    def random_state(self) -> dict[str, Any]:
        """The global generators, and those that the loaders own."""
        return random_state() | {"loaders": self.generator_states()}

    def set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state)
        self.set_generator_states(state["loaders"])

    def generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def set_generator_states(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=False):
            generator.set_state(state)

    def set_epoch(self, epoch: int) -> None:
        for sampler in self.samplers:
            if callable(getattr(sampler, "set_epoch", None)):
                sampler.set_epoch(epoch)

    def dataset_epochs(self) -> list[int | None]:
        """Lightning tells samplers the epoch. Users tell their datasets, in a hook that a resume does not repeat."""
        return [dataset.epoch if type(dataset.epoch) is int else None for dataset in self._told_epochs]

    def set_dataset_epochs(self, epochs: list[int | None]) -> None:
        for dataset, epoch in zip(self._told_epochs, epochs, strict=False):
            if epoch not in (None, dataset.epoch):
                dataset.set_epoch(epoch)

    def start_persistent_workers(self) -> None:
        """They draw a seed from the global generator as they start, and not in later epochs."""
        for loader in self.persistent:
            iter(loader)

    def is_loader(self, owner: Any) -> bool:
        return any(owner is loader for loader in self.loaders)


def state_of(owner: Any) -> Any:
    """A copy, since a `state_dict` may hold the lists that its owner goes on changing. None if it has none yet."""
    try:
        return deepcopy(owner.state_dict())
    except Exception:  # Lightning never asks a dataset, so a fit must not fail on one that cannot answer
        return None


def load_states(owners: list[Any], states: list[Any]) -> None:
    for owner, state in zip(owners, states, strict=False):
        if state is not None:
            owner.load_state_dict(deepcopy(state))


def _samplers(loader: Any) -> list[Any]:
    found = (getattr(owner, "sampler", None) for owner in (loader, getattr(loader, "batch_sampler", None)))
    return [sampler for sampler in found if sampler is not None]


def _stateful_parts(loader: Any) -> list[Any]:
    parts = [loader.dataset, loader.batch_sampler, *_samplers(loader)] if isinstance(loader, DataLoader) else [loader]
    return list(filter(_has_state, parts))


def _has_state(thing: Any) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def _distinct(things: Iterable[Any]) -> list[Any]:
    return list({id(thing): thing for thing in things}.values())
