"""Follows the validation loaders through a fit: schedulers and early stopping act on what they give."""

from typing import Any

from lightning_interventions._compat.interception import Proceed
from lightning_interventions._compat.loops import Loops

from .loader_state import Build, LoaderGroup, as_when_built, build_now


class ValidationLoaders:
    def __init__(self, trainer: Any, loops: Loops) -> None:
        self._trainer, self._loops = trainer, loops
        self._group = LoaderGroup([])
        self._build: Build | None = None
        self._has_run = False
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

    def run(self, proceed: Proceed) -> Any:
        results = proceed()
        self._has_run = True
        return results

    def state_dict(self) -> dict[str, Any]:
        return {
            "build": self._build,
            "reloaded_at": self._loops.validation_reloaded_at,
            "has_run": self._has_run,
            "generators": self._group.generator_states(),
        }

    def restore(self) -> None:
        saved = self.saved
        assert saved is not None
        if saved["build"] is None:  # the first run had not built them yet, and may have drawn numbers when it did
            self._loops.drop_validation_loaders()
            self._group, self._build = LoaderGroup([]), None
        elif self._trainer.enable_validation:
            self._loops.build_validation_loaders()
        self._loops.validation_reloaded_at, self._has_run = saved["reloaded_at"], saved["has_run"]
        if self._has_run:
            self._group.start_persistent_workers()
        self._group.set_generator_states(saved["generators"])
        self.saved = None
