"""Puts the training loaders back where a record ends, and checks each recorded batch on the way."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_interventions._compat.fetching import Fetching
from lightning_interventions._compat.interception import Proceed
from lightning_interventions.console import logger
from lightning_interventions.reproducibility.digest import digest

from .fingerprints import Fingerprint, leaves
from .loader_record import ANCHOR_SPACING, FIRST_FETCHES
from .loader_state import LoaderGroup, load_states, state_of

LONG_REPLAY = 1000
DIFFERENT_BATCHES = (
    "the training loader no longer gives the batches that it gave: the data has changed, or it keeps state that "
    "cannot be saved, such as its own generator or a persistent worker's"
)


class LoaderReplay:
    """Stands between Lightning and the loaders from when a resumed fit builds them until they are back in place."""

    def __init__(self, trainer: Any, fetching: Fetching, saved: dict[str, Any]) -> None:
        self._trainer, self._fetching, self._saved = trainer, fetching, saved
        self._group = LoaderGroup(fetching.loaders)
        self._origin: dict[str, Any] | None = None
        self._fetches = 0
        self._matches = True
        self.last_batch: Any = None

    def start(self, proceed: Proceed) -> Any:
        if self._origin is None:
            return self._fetching.start_idle(proceed)
        started, self._fetches = proceed(), self._origin["index"]
        self._fetching.skip_to(self._origin["index"], self._origin["cycled"])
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
        origins = list(self._origins())
        if len(origins) == 1:
            is_exact = self._replay(origins[0], count)
        else:
            # Where training had not been given a batch yet, the one that was fetched for it tells the origins apart.
            checked = max(count, int(0 in saved["fingerprints"]))
            origin = next((each for each in origins if self._replay(each, checked, gives_up=True)), None)
            is_exact = origin is not None
            if origin is None or checked != count:
                self._replay(origin or origins[0], count)
        for owner, state in zip(group.changeable, saved["end"] or [], strict=False):
            if str(Fingerprint(state_of(owner))) != str(Fingerprint(state)):  # a hook had changed it
                load_states([owner], [state])
        if saved["length"] not in (None, length := self._trainer.num_training_batches):
            return f"an epoch had {saved['length']} batches, and now has {length}"
        if any(getattr(each, "num_workers", 0) > 1 and not getattr(each, "in_order", True) for each in group.loaders):
            return "the training loader has `in_order=False`, so its order depends on its workers' speed"
        return None if is_exact else DIFFERENT_BATCHES

    def _origins(self) -> Iterator[dict[str, Any]]:
        """The points to replay from, with the quickest first."""
        saved, stateful = self._saved, self._group.stateful
        # An anchor lies some batches back, so that a state which leaves something out is noticed.
        latest = saved["delivered"] - (0 if saved["start"] is None else ANCHOR_SPACING)
        anchors = [anchor for anchor in saved["anchors"] if anchor["index"] <= latest][:1]
        start = {"index": 0, "states": saved["start"], "cycled": []}
        yield from (each for each in (*anchors, start) if each["states"] and len(each["states"]) == len(stateful))
        # A stream may still hold the last epoch's end when it is started, and go back to its beginning only if it
        # has not just been given a state.
        yield start | {"states": None}

    def _replay(self, origin: dict[str, Any], count: int, gives_up: bool = False) -> bool:
        """Whether the loaders gave the recorded batches, from `origin` until training has had `count`."""
        saved, group = self._saved, self._group
        group.set_epoch(saved["epoch"])
        for sampler, seed in zip(group.seeded_samplers, saved["sampler_seeds"], strict=False):
            sampler.seed = seed
        if group.persistent:
            self._fetching.stop_workers()
        if not saved["starts_workers"]:
            group.start_persistent_workers()
        load_states(group.stateful, origin["states"])
        if count - origin["index"] >= LONG_REPLAY:
            logger.info(
                f"Reading {count - origin['index']:,} batches again, to find the checkpoint's place in the data."
            )
        group.set_random_state(saved["at_iter"])
        self._origin, self._matches = origin, True
        self._fetching.restart(origin["index"])
        for _ in range(count - origin["index"]):
            if gives_up and not self._matches:
                break
            self.last_batch = self._fetching.next_batch()
        return self._matches and self._fetches == count + self._fetching.lookahead

    def _is_as_recorded(self, index: int, batch: Any) -> bool:
        if index == 0 and (whole := self._saved.get("first_batch")):  # all that format 1 has
            return whole == digest(leaf for leaf in leaves(batch) if type(leaf) is torch.Tensor)
        recorded = self._saved["fingerprints"].get(index)
        return recorded is None or recorded == str(Fingerprint(batch))
