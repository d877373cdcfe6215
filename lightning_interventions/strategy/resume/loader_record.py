"""Records an epoch of the training loaders, so that a resume can repeat it and check that it has.

Fetches are numbered from 0 in each epoch. For the first and the latest of them, the record holds a fingerprint of the
batch and the random state that it was drawn from. Loaders that can place themselves also leave *anchors*: their
states before a recent fetch.
"""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_interventions._compat.fetching import Fetching
from lightning_interventions._compat.interception import Proceed

from .fingerprints import Fingerprint, is_plain
from .loader_state import Build, LoaderGroup, state_of

FIRST_FETCHES = 64
ANCHOR_SPACING = 16


@dataclass
class LoaderPosition:
    """A point in a record. It is cheap to take after each batch, and is written out only for a checkpoint."""

    group: LoaderGroup
    record: dict[str, Any]
    delivered: int
    """The batches that training has been given."""
    length: float
    dataset_epochs: list[int | None]
    end: list[Any] | None
    """Once the epoch's batches are over, the states of what a hook may have changed."""

    def state_dict(self) -> dict[str, Any]:
        record = self.record
        # Lightning stores a loader's own state in any case. A dataset's must not make the file unsafe to load.
        is_stored_anyway = all(map(self.group.is_loader, self.group.stateful))
        return record | {
            "draws": {index: states for index, states in record["draws"].items() if states},
            "cycles": dict(record["cycles"]),
            "fingerprints": {index: str(fingerprint) for index, fingerprint in record["fingerprints"].items()},
            "anchors": [anchor for anchor in record["anchors"] if is_stored_anyway or is_plain(anchor)],
            "start": record["start"] if is_stored_anyway or is_plain(record["start"]) else None,
            "end": self.end if is_plain(self.end) else None,
            "dataset_epochs_now": self.dataset_epochs,
            "delivered": self.delivered,
            "length": self.length,
        }


class LoaderRecorder:
    def __init__(self, trainer: Any, fetching: Fetching, build: Build) -> None:
        self._trainer, self._fetching, self.build = trainer, fetching, build
        self.group = LoaderGroup(fetching.loaders)
        self._record: dict[str, Any] = {}
        self._fetches = 0
        self._replayed_random: dict[str, Any] = {}
        """The random state that a replay would be in, which makes none of training's draws."""

    def start(self, proceed: Proceed) -> Any:
        group = self.group = LoaderGroup(self._fetching.loaders)
        record = {
            "build": self.build,
            "epoch": self._trainer.current_epoch,
            "starts_workers": not self._record,
            "sampler_seeds": [sampler.seed for sampler in group.seeded_samplers],
            "dataset_epochs": group.dataset_epochs(),
            "at_iter": group.random_state(),
        }
        # Starting a loader may run its sampler ahead, whereas a loader's own state is the last epoch's until then.
        parts = {id(owner): state_of(owner) for owner in group.stateful if not group.is_loader(owner)}
        started = proceed()
        states = [parts[id(owner)] if id(owner) in parts else state_of(owner) for owner in group.stateful]
        self._record = record | {"start": states or None, "anchors": [], "draws": {}, "cycles": {}, "fingerprints": {}}
        self._fetches = 0
        return started

    def fetch(self, proceed: Proceed) -> Any:
        index, before, iterators = self._fetches, self.group.random_state(), self._fetching.iterators
        self._fetches += 1
        if index and index % ANCHOR_SPACING == 0:
            self._drop_anchor(index)
        try:
            fetched = proceed()
        except StopIteration:
            self._note(index, None, before, iterators)
            raise
        self._note(index, fetched[0], before, iterators)
        return fetched

    @property
    def is_at_start(self) -> bool:
        return self._fetches == 0

    def start_again(self) -> None:
        self.group.set_random_state(self._record["at_iter"])
        self._fetching.start_loaders()

    def position(self, is_epoch_over: bool) -> LoaderPosition:
        end = list(map(state_of, self.group.changeable)) if is_epoch_over else None
        delivered = max(self._fetches - self._fetching.lookahead, 0)
        length = self._trainer.num_training_batches
        return LoaderPosition(self.group, self._record, delivered, length, self.group.dataset_epochs(), end)

    def go_on_from(self, saved: dict[str, Any]) -> None:
        self._record = saved | {key: dict(saved[key]) for key in ("draws", "cycles", "fingerprints")}
        self._fetches = saved["delivered"] + self._fetching.lookahead
        self._record["anchors"] = [anchor for anchor in saved["anchors"] if anchor["index"] < self._fetches]

    def _note(self, index: int, batch: Any, before: dict[str, Any], iterators: list[Any]) -> None:
        record, after = self._record, self.group.random_state()
        drawn = [name for name in before if not _is_same(before[name], after[name])]
        if restarted := [place for place, now in enumerate(self._fetching.iterators) if now is not iterators[place]]:
            record["cycles"][index] = restarted
        if index % ANCHOR_SPACING == 0:
            needed = list(before)
        else:
            needed = [
                name for name in drawn if restarted or not _is_same(before[name], self._replayed_random.get(name))
            ]
        record["draws"][index] = {name: before[name] for name in needed}
        record["fingerprints"][index] = Fingerprint(batch)
        self._replayed_random |= record["draws"][index] | {name: after[name] for name in drawn}

    def _drop_anchor(self, index: int) -> None:
        """Also forgets the fetches before the previous anchor, apart from the first, and each loader's last restart."""
        record, oldest = self._record, index - ANCHOR_SPACING
        if self.group.can_place_itself:
            anchor = {"index": index, "states": list(map(state_of, self.group.stateful))}
            record["anchors"] = [*record["anchors"][-1:], anchor | {"cycled": self._fetching.cycled}]
        cycles = sorted(item for item in record["cycles"].items() if item[0] < oldest)
        restarts = set({loader: fetch for fetch, loaders in cycles for loader in loaders}.values())
        for key, kept in (("fingerprints", set()), ("draws", restarts), ("cycles", restarts)):
            record[key] = {
                at: each for at, each in record[key].items() if not FIRST_FETCHES <= at < oldest or at in kept
            }


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return second is not None and torch.equal(first, second)
    if isinstance(first, list):
        return second is not None and all(map(torch.equal, first, second))
    return bool(first == second)
