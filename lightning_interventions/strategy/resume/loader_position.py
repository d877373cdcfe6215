"""Puts any training loader back where it was, by replaying the epoch from the same random state."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DistributedSampler

from lightning_interventions._compat.namespaces import lightning_part
from lightning_interventions.reproducibility.digest import digest
from lightning_interventions.reproducibility.preserve import random_state, set_random_state


class RecordedLoader(Iterable[Any]):
    """Mixin for Lightning's CombinedLoader. Python lets it in only if it has the same base."""

    position: "LoaderPosition"

    def __iter__(self: Any) -> Any:
        self.position.before_iter()
        return super().__iter__()

    def __next__(self: Any) -> Any:
        return self.position.fetch(super().__next__)  # type: ignore[misc]


class LoaderPosition:
    """Records the random state at each moment when the loaders may have drawn an order."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._loader = loop._combined_loader
        self._record: dict[str, Any] = {}
        # Two, since Lightning fetches one batch ahead from a loader of unknown length.
        self._latest: deque[tuple[int, Any]] = deque(maxlen=2)
        self._fetched = 0
        self._replaying = False
        self._iterations = 0

    def random_state(self) -> dict[str, Any]:
        """The global generators, and those that the loaders own."""
        return random_state() | {"loaders": [generator.get_state() for generator in self._generators()]}

    def set_random_state(self, state: dict[str, Any]) -> None:
        set_random_state(state)
        for generator, saved in zip(self._generators(), state["loaders"], strict=False):
            generator.set_state(saved)

    def before_iter(self) -> None:
        self._fetched = 0
        self._latest.clear()
        if not self._replaying:
            self._record = {
                "epoch": self._loop.epoch_progress.current.processed,
                "starts_workers": self._iterations == 0,
                "sampler_seeds": [sampler.seed for sampler in self._distributed_samplers()],
                "at_iter": self.random_state(),
                "at_fetch": {},
                "first_batch": None,
            }
        self._iterations += 1

    def fetch(self, next_batch: Any) -> Any:
        index, record = self._fetched, self._record
        self._fetched += 1
        if self._replaying and index in record["at_fetch"]:
            self.set_random_state(record["at_fetch"][index])
        before, iterators = self.random_state(), list(self._loader._iterator.iterators)
        batch = next_batch()
        self._latest.append((index, before))
        has_cycled = any(a is not b for a, b in zip(iterators, self._loader._iterator.iterators, strict=True))
        if index == 0 or has_cycled:
            record["at_fetch"][index] = before
        if index == 0:
            tensors = [leaf for leaf in tree_leaves(batch) if type(leaf) is torch.Tensor]
            record["first_batch"] = digest(t for t in tensors if t.layout == torch.strided and not t.is_nested)
        return batch

    def state_dict(self) -> dict[str, Any]:
        at_fetch = self._record["at_fetch"] | dict(self._latest)
        return self._record | {"at_fetch": at_fetch, "own": self._loader._state_dicts()}

    def restore(self, state: dict[str, Any], batches: int) -> tuple[Any, str | None]:
        """Move past `batches` batches. Returns the last of them, and why the result is inexact if it is."""
        self._record = {key: value for key, value in state.items() if key != "own"}
        self._record["at_fetch"] = dict(state["at_fetch"])
        fetcher, batch = self._loop._data_fetcher, None
        for loader in self._loader.flattened:
            lightning_part(self._loop, "loops.fit_loop")._set_sampler_epoch(loader, state["epoch"])
        for sampler, seed in zip(self._distributed_samplers(), state["sampler_seeds"], strict=False):
            sampler.seed = seed
        if state["starts_workers"]:  # persistent workers draw their seed only when they start
            self._loader.reset()
        self._loader._load_state_dicts(state["own"])
        self.set_random_state(state["at_iter"])
        self._replaying = True
        iter(fetcher)
        if len(state["own"]) == len(self._loader.flattened):  # loaders with a state_dict place themselves
            fetcher.fetched += batches
            self._fetched += batches
        elif state["own"]:
            self._replaying = False
            return None, "some training loaders have a state_dict and others have none"
        else:
            # A training_step that takes `dataloader_iter` gets its batches through a wrapper.
            source = getattr(fetcher, "iterator_wrapper", fetcher)
            for _ in range(batches):
                batch = next(source, [None])[0]
        self._replaying = False
        if self._record["first_batch"] != state["first_batch"] and state["first_batch"] is not None:
            return batch, (
                "the training loader no longer gives the batches that it gave: the data has changed, or it draws "
                "from a generator that cannot be saved, such as its own or a persistent worker's"
            )
        return batch, None

    def _shufflers(self) -> list[Any]:
        """The loaders and their samplers."""
        found = []
        for loader in self._loader.flattened:
            owners = (loader, getattr(loader, "batch_sampler", None))
            found += [loader, *(getattr(owner, "sampler", None) for owner in owners)]
        return found

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(shuffler, "generator", None) for shuffler in self._shufflers())
        return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))

    def _distributed_samplers(self) -> list[DistributedSampler[Any]]:
        return [shuffler for shuffler in self._shufflers() if isinstance(shuffler, DistributedSampler)]
