"""Settings that hooks change as a fit goes, and that no state_dict holds.

A resume does not run past hooks again, so it would lose a layer frozen in `on_train_epoch_start`, or the
factor that a GradientAccumulationScheduler has set.
"""

from typing import Any


class HookSettings:
    """Keeps only what has changed since training began, so a setting changed between runs still applies."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial: dict[str, Any] = {}
        self.changed: dict[str, Any] = {}

    def begin(self) -> None:
        self._initial = {key: getattr(*home) for key, home in self._homes().items()}

    def note(self) -> None:
        now = {key: getattr(*home) for key, home in self._homes().items()}
        self.changed = {key: value for key, value in now.items() if value != self._initial.get(key, value)}

    def restore(self, changed: dict[str, Any]) -> None:
        self.changed, homes = changed, self._homes()
        for key in changed.keys() & homes.keys():
            setattr(*homes[key], changed[key])

    def _homes(self) -> dict[str, tuple[Any, str]]:
        module = self._trainer.lightning_module
        owners = [("", self._trainer, "accumulate_grad_batches")]
        owners += [(name, part, "training") for name, part in module.named_modules()]
        owners += [(name, parameter, "requires_grad") for name, parameter in module.named_parameters()]
        return {f"{name}.{setting}": (owner, setting) for name, owner, setting in owners}
