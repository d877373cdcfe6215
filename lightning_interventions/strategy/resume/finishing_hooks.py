"""Notes who has run a hook in which a checkpoint may be saved, so that a resume runs the rest and no one twice."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning_interventions._compat.loops import Loops

FINISHING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
MODULE = "LightningModule"


class FinishingHooks:
    def __init__(self, loops: Loops, on_failure: Callable[[], None]) -> None:
        self._loops, self._on_failure = loops, on_failure
        self._skipped: set[str] = set()
        self.hook: str | None = None
        """The hook that has begun since the last `clear`."""
        self.called: list[str] = []
        """Those who have run it, and the one who is running it."""
        self.outputs: Any = None
        """What `training_step` returned, if the hook is `on_train_batch_end`."""

    def clear(self) -> None:
        self.hook, self.called, self.outputs = None, [], None

    @contextmanager
    def tracking(self, trainer: Any) -> Iterator[None]:
        """Wraps these hooks on the module and on each callback."""
        receivers = {MODULE: trainer.lightning_module}
        for callback in trainer.callbacks:
            name = callback.state_key
            while name in receivers:  # stateless callbacks may share a key
                name += "'"
            receivers[name] = callback
        shadowed = []  # a LambdaCallback's hooks are its own attributes
        for name, receiver in receivers.items():
            for hook in FINISHING_HOOKS:
                if callable(method := getattr(receiver, hook)):
                    shadowed.append((receiver, hook, vars(receiver).get(hook)))
                    vars(receiver)[hook] = _TrackedHook(method, partial(self._call, hook, name))
        try:
            yield
        finally:
            for receiver, hook, own in reversed(shadowed):
                if own is None:
                    vars(receiver).pop(hook, None)
                else:
                    vars(receiver)[hook] = own

    @contextmanager
    def skipping(self, names: Iterable[str]) -> Iterator[None]:
        self._skipped = set(names)
        try:
            yield
        finally:
            self._skipped = set()

    def _call(self, hook: str, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._loops.running_hook != hook:  # the user's own code calls it
            return method(*args, **kwargs)
        if hook != self.hook:
            self.hook, self.called, self.outputs = hook, [], args[-3] if hook == "on_train_batch_end" else None
        self.called.append(name)
        if name in self._skipped:
            return None
        try:
            return method(*args, **kwargs)
        except BaseException:
            self.called = [each for each in self.called if each != name]
            self._on_failure()
            raise


class _TrackedHook:
    def __init__(self, method: Callable[..., Any], call: Callable[..., Any]) -> None:
        self.__wrapped__, self._call = method, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        """A copy of the module, such as an average's or a pickled one, gets the plain hook and nothing of ours."""
        return partial, (self.__wrapped__,)
