"""Follows the validation loaders through a fit: schedulers and early stopping act on what they give."""

from typing import Any

from lightning_interventions._compat.interception import Proceed
from lightning_interventions._compat.loops import Loops

from .fingerprints import Fingerprint, is_plain
from .loader_state import Build, LoaderGroup, as_when_built, build_now, load_states, state_of

UNSAVED_STATE = (
    "a validation loader keeps state that cannot be saved, such as its own generator or a persistent worker's"
)


class ValidationLoaders:
    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self._group = LoaderGroup([])
        self._build: Build | None = None
        self._has_run = False
        self._states: list[Any] = []
        """Those of the loaders' datasets and samplers, after the latest validation."""
        self._when_built: list[str] = []
        self.saved: dict[str, Any] | None = None
        """The state to resume from, until it is restored."""

    def build(self, proceed: Proceed) -> None:
        """Lightning calls this before each validation, and builds the loaders if it has none or a reload is due."""
        if self.saved is None or self.saved["build"] is None:
            build = build_now(self._trainer)
            proceed()
        elif self._loops.validation_loaders is None:
            with as_when_built(build := self.saved["build"], self._trainer, self._loops):
                proceed()
        else:
            return
        if (loaders := self._loops.validation_loaders) is not None and loaders is not self._group.loaders:
            self._group, self._build, self._has_run = LoaderGroup(loaders), build, False
            self._states, self._when_built = [], [_fingerprint(loader) for loader in loaders]

    def run(self, proceed: Proceed) -> Any:
        results = proceed()
        states = list(map(state_of, self._group.changeable))
        self._has_run, self._states = True, states if is_plain(states) else []
        return results

    def state_dict(self) -> dict[str, Any]:
        return {
            "build": self._build,
            "reloaded_at": self._loops.validation_reloaded_at,
            "has_run": self._has_run,
            "states": self._states,
            "generators": self._group.generator_states(),
        }

    def restore(self) -> str | None:
        """Returns why later validations may not be as they would have been, if there is a reason."""
        saved = self.saved
        assert saved is not None
        if saved["build"] is None:  # the first run had not built them yet, and may have drawn numbers when it did
            self._loops.drop_validation_loaders()
            self._group, self._build = LoaderGroup([]), None
        elif self._trainer.enable_validation:
            self._loops.build_validation_loaders()
        self._loops.validation_reloaded_at, self._has_run = saved["reloaded_at"], saved["has_run"]
        self._states = saved["states"]
        states, inexact = dict(zip(map(id, self._group.changeable), self._states, strict=False)), None
        for loader, when_built in zip(self._group.loaders, self._when_built, strict=False) if self._has_run else ():
            parts = LoaderGroup([loader]).changeable
            if parts and states and not _starts_over(loader, when_built):
                load_states(parts, [states.get(id(part)) for part in parts])
                if not getattr(loader, "num_workers", 0):
                    continue
            # This also starts persistent workers, which draw a seed as they start and not in later validations.
            if not _repeats_itself(loader):
                inexact = UNSAVED_STATE
        self._group.set_generator_states(saved["generators"])
        self.saved = None
        return inexact


def _repeats_itself(loader: Any) -> bool:
    """Whether the same random state gives the same first batch."""
    group, batches = LoaderGroup([loader]), set()
    group.start_persistent_workers()
    random = group.random_state()
    for _ in range(2):
        group.set_random_state(random)
        batches.add(str(Fingerprint(next(iter(loader), None))))
    return len(batches) == 1


def _starts_over(loader: Any, when_built: str) -> bool:
    """Whether its state is only a place within one pass. Given the last pass's end, it would yield nothing."""
    if getattr(loader, "num_workers", 0):
        return False  # its workers move their own copies
    after_one_batch = []
    for _ in range(2):
        next(iter(loader), None)
        after_one_batch.append(_fingerprint(loader))
    return after_one_batch[0] == after_one_batch[1] != when_built


def _fingerprint(loader: Any) -> str:
    return str(Fingerprint(list(map(state_of, LoaderGroup([loader]).changeable))))
