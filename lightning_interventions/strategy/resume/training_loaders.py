"""Follows the training loaders through a fit, in which Lightning may build them more than once."""

from contextlib import ExitStack
from typing import Any

from lightning_interventions._compat.fetching import Fetching, require_fetching
from lightning_interventions._compat.interception import Proceed
from lightning_interventions._compat.loops import Loops

from .loader_record import LoaderRecorder
from .loader_replay import LoaderReplay
from .loader_state import Build, as_when_built, build_now
from .sticky_stream import StickyStream


class TrainingLoaders:
    recorder: LoaderRecorder

    def __init__(self, trainer: Any, loops: Loops, cleanup: ExitStack) -> None:
        require_fetching(trainer)
        self._trainer, self._loops = trainer, loops
        self._interception = cleanup.enter_context(ExitStack())
        self._build: Build | None = None
        self._replay: LoaderReplay | None = None
        self._sticky_stream: StickyStream | None = None
        self._is_fit_running = False
        self.saved: dict[str, Any] | None = None
        """The position to resume from, until the loaders are back there."""

    def on_fit_running(self) -> None:
        """Loaders that were built for `configure_optimizers` are the first epoch's, which may not be the saved ones."""
        self._is_fit_running = True
        if self._build is None or (self.saved is not None and self._build is not self.saved["build"]):
            self.drop()

    def drop(self) -> None:
        self._loops.drop_training_loaders()
        self._build = self._replay = None

    def build(self, proceed: Proceed) -> None:
        """Lightning calls this before each epoch, and builds the loaders if it has none or they are due a reload."""
        saved = self.saved
        if saved is None or not (self._is_fit_running or saved["build"]["epoch"] == self._trainer.current_epoch):
            self._build = build_now(self._trainer)
            proceed()
        elif self._build is not saved["build"]:
            self.drop()
            self._build = saved["build"]
            with as_when_built(saved["build"], self._trainer, self._loops):
                proceed()

    def on_built(self, load_states: Proceed) -> None:
        assert self._build is not None
        self._interception.close()
        fetching = Fetching(self._trainer)
        self.recorder = LoaderRecorder(self._trainer, fetching, self._build)
        self._interception.enter_context(fetching.intercept(start=self._start, fetch=self._fetch))
        if self.saved is None:
            load_states()
        else:
            self._replay = LoaderReplay(self._trainer, fetching, self.saved)

    def restore(self, is_epoch_over: bool) -> tuple[Any, str | None]:
        """Returns the batch last trained on, and why the position is inexact if it is."""
        assert self._replay is not None and self.saved is not None
        inexact, batch = self._replay.run(is_epoch_over), self._replay.last_batch
        self.recorder.go_on_from(self.saved)
        self._sticky_stream = self._replay.sticky_stream
        self._replay = self.saved = None
        return batch, inexact

    def _start(self, proceed: Proceed) -> Any:
        return (self._replay or self.recorder).start(proceed)

    def _fetch(self, proceed: Proceed) -> Any:
        if self._replay is not None:
            return self._replay.fetch(proceed)
        if self._sticky_stream is not None and self.recorder.is_at_start:
            stream, self._sticky_stream = self._sticky_stream, None
            fetched = self.recorder.fetch(proceed)
            if not stream.is_stuck:
                return fetched
            stream.release()
            self.recorder.start_again()
        return self.recorder.fetch(proceed)
