"""Puts the training loaders back where a record ends, and checks each recorded batch on the way."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from lightning_interventions._compat.fetching import Fetching
from lightning_interventions._compat.interception import Proceed
from lightning_interventions.console import logger
from lightning_interventions.reproducibility.digest import digest

from .fingerprints import Fingerprint, leaves
from .loader_record import ANCHOR_SPACING, FIRST_FETCHES
from .loader_state import LoaderGroup, load_states, state_of
from .sticky_stream import StickyStream

LONG_REPLAY = 1000
DIFFERENT_BATCHES = (
    "the training loader no longer gives the batches that it gave: the data has changed, or it keeps state that "
    "cannot be saved, such as its own generator or a persistent worker's"
)


@dataclass(eq=False)
class _Origin:
    """Where a replay starts: at fetch `index`, once `owners` have been given `states`."""

    index: int = 0
    cycled: list[bool] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)


class LoaderReplay:
    """Stands between Lightning and the loaders from when a resumed fit builds them until they are back in place."""

    def __init__(self, trainer: Any, fetching: Fetching, saved: dict[str, Any]) -> None:
        self._trainer, self._fetching, self._saved = trainer, fetching, saved
        self._group = LoaderGroup(fetching.loaders)
        self._origin: _Origin | None = None
        self._fetches = 0
        self._matches = True
        self.last_batch: Any = None
        self.sticky_stream: StickyStream | None = None

    def start(self, proceed: Proceed) -> Any:
        if self._origin is None:
            return self._fetching.start_idle(proceed)
        started, self._fetches = proceed(), self._origin.index
        self._fetching.skip_to(self._origin.index, self._origin.cycled)
        return started

    def fetch(self, proceed: Proceed) -> Any:
        if self._origin is None:
            return proceed()
        index, batch = self._fetches, None
        self._fetches += 1
        if draws := self._saved["draws"].get(index):
            self._group.set_random_state(self._group.random_state() | draws)
        try:
            batch, *_ = fetched = proceed()
            return fetched
        finally:
            self._matches &= self._is_as_recorded(index, batch)

    def run(self, is_epoch_over: bool) -> str | None:
        """Returns why the loaders may not go on as they would have, if there is a reason."""
        saved, group, count = self._saved, self._group, self._saved["delivered"]
        # State that no one saves is still rebuilt by repeating a loader's first epoch. In a later epoch it has had
        # time to show, so the first batches will do as a check.
        if is_epoch_over and not group.stateful and saved["epoch"] > saved["build"]["epoch"]:
            count = min(count, FIRST_FETCHES)
        is_exact = self._replay_from_best(count) if group.stateful else self._replay(_Origin(), count)
        group.set_dataset_epochs(saved["dataset_epochs_now"])
        for owner, state in zip(group.changeable, saved["end"] or [], strict=False):
            if str(Fingerprint(state_of(owner))) != str(Fingerprint(state)):  # a hook had changed it
                load_states([owner], [state])
        if saved["length"] not in (None, length := self._trainer.num_training_batches):
            return f"an epoch had {saved['length']} batches, and now has {length}"
        if any(getattr(each, "num_workers", 0) > 1 and not getattr(each, "in_order", True) for each in group.loaders):
            return "the training loader has `in_order=False`, so its order depends on its workers' speed"
        return None if is_exact else DIFFERENT_BATCHES

    def _replay_from_best(self, count: int) -> bool:
        """Loaders differ in what their state means, so each origin is tried in turn, with the quickest first."""
        saved, group = self._saved, self._group
        fresh = _Origin(owners=group.changeable, states=list(map(state_of, group.changeable)))
        origins = [
            *self._anchor(fresh),
            *([_Origin(owners=group.stateful, states=saved["start"])] if self._fits(saved["start"]) else []),
            # A stream may still hold the last epoch's end as it starts, and begin anew only if given no state.
            _Origin(),
            fresh,
        ]
        # Where training had not been given a batch yet, the one that was fetched for it tells the origins apart.
        checked = max(count, int(0 in saved["fingerprints"]))
        best = next((origin for origin in origins if self._replay(origin, checked, gives_up=True)), None)
        if best is None or checked != count:
            self._replay(best or origins[0], count)
        if best not in (None, origins[0]):
            self.sticky_stream = None
        return best is not None

    def _anchor(self, fresh: _Origin) -> list[_Origin]:
        """The anchor to place the loaders at, if there is one that will not upset their later epochs."""
        saved, group = self._saved, self._group
        # It lies some batches back, so that a state which leaves something out is noticed.
        latest = saved["delivered"] - (0 if saved["start"] is None else ANCHOR_SPACING)
        found = next(
            (each for each in saved["anchors"] if each["index"] <= latest and self._fits(each["states"])), None
        )
        if found is None:
            return []
        anchor = _Origin(found["index"], found["cycled"], group.stateful, found["states"])
        one_batch = partial(self._replay, count=anchor.index + 1 - self._fetching.lookahead, gives_up=True)
        if group.changeable and anchor.index in saved["fingerprints"] and one_batch(anchor):
            stream = StickyStream(group, fresh.states)
            if one_batch(replace(anchor, owners=[])):  # the same batch again, though it was given no state
                if len(group.loaders) > 1 or getattr(group.loaders[0], "num_workers", 0) > 0:
                    return []
                self.sticky_stream = stream
        return [anchor]

    def _fits(self, states: list[Any] | None) -> bool:
        return states is not None and len(states) == len(self._group.stateful)

    def _replay(self, origin: _Origin, count: int, gives_up: bool = False) -> bool:
        """Whether the loaders gave the recorded batches, from `origin` until training has had `count`."""
        saved, group = self._saved, self._group
        group.set_epoch(saved["epoch"])
        group.set_dataset_epochs(saved["dataset_epochs"])
        for sampler, seed in zip(group.seeded_samplers, saved["sampler_seeds"], strict=False):
            sampler.seed = seed
        if group.persistent and origin.index == 0:
            self._fetching.stop_workers()
            if not saved["starts_workers"]:
                group.start_persistent_workers()
        load_states(origin.owners, origin.states)
        if (batches := count - origin.index) >= LONG_REPLAY:
            logger.info(f"Reading {batches:,} batches again, to find the checkpoint's place in the data.")
        group.set_random_state(saved["at_iter"])
        self._origin, self._matches = origin, True
        try:
            self._fetching.restart(origin.index)
        except StopIteration:  # StatefulDataLoader counts twice the batches that it skips in a stream with no state
            return not gives_up and bool(origin.owners) and self._replay(_Origin(), count)
        for _ in range(batches):
            if gives_up and not self._matches:
                break
            self.last_batch = self._fetching.next_batch()
        return self._matches and self._fetches == count + self._fetching.lookahead

    def _is_as_recorded(self, index: int, batch: Any) -> bool:
        if index == 0 and (whole := self._saved.get("first_batch")):  # all that format 1 has
            return whole == digest(leaf for leaf in leaves(batch) if type(leaf) is torch.Tensor)
        recorded = self._saved["fingerprints"].get(index)
        return recorded is None or recorded == str(Fingerprint(batch))
