"""The callback that connects a Trainer's hooks to the shared pipeline."""

import sys
import warnings
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pytorch_lightning
from pytorch_lightning import LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

from lightning_interventions.activations.modulation import modulations
from lightning_interventions.errors import InterventionError
from lightning_interventions.sparsity.masks import weights

from .coordinator import Coordinator
from .participant import Participant
from .schedule import EventSchedule

if TYPE_CHECKING or "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import Callback
else:

    class Callback(pytorch_lightning.Callback, sys.modules["lightning.pytorch"].Callback):
        """Outside a list, a Trainer accepts only a Callback from its own copy of Lightning."""


class Intervention(Participant, Callback):
    """Base of the callbacks. The first one in a Trainer drives the pipeline for all of them."""

    @property
    @override
    def state_key(self) -> str:
        return self.key

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        Coordinator.of(trainer).setup(fitting=stage == "fit")

    def _open(self, trainer: Trainer, pl_module: LightningModule) -> None:
        Coordinator.of(trainer).open()

    on_fit_start = on_validation_start = on_test_start = on_predict_start = _open

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self.leads:
            Coordinator.of(trainer).before_batch(batch_idx)

    @override
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.leads:
            Coordinator.of(trainer).after_backward()

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self.leads:
            Coordinator.of(trainer).before_update(optimizer)

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.leads:
            Coordinator.of(trainer).after_batch(batch_idx)

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.leads and not trainer.barebones:
            # Every rank has the same figures; `max` says so to Lightning and cannot round them.
            pl_module.log_dict(Coordinator.of(trainer).metrics(), sync_dist=True, reduce_fx="max")

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        Coordinator.of(trainer).close()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        Coordinator.of(trainer).close()


class KeepMasks(Intervention):
    """Train a model under the masks that it already has. Every other callback here does that too."""

    def __init__(self) -> None:
        super().__init__()

    @override
    def check(self, run: Coordinator) -> None:
        masked = any(weight.mask is not None for weight in weights(run.model))
        if not (masked or modulations(run.model) or any(peer.changes_masks for peer in run.participants)):
            raise InterventionError(
                "KeepMasks found no masks to keep. load_from_checkpoint and load_state_dict bring only the zeros; "
                "use restore(model, checkpoint) or set_masks(model, masks)."
            )


class Scheduled(Intervention):
    """An intervention with a timetable and a seed."""

    def __init__(self, event_schedule: EventSchedule, seed: int | None = None, **arguments: Any) -> None:
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral)):
            raise InterventionError(f"`seed` must be an integer, not {seed!r}.")
        self.event_schedule, self.seed = event_schedule, None if seed is None else int(seed)
        times = {"at": event_schedule.at, "until": event_schedule.until, "every": event_schedule.every}
        super().__init__(**arguments, **times, seed=self.seed)

    @property
    def run_seed(self) -> int:
        return self.state["seed"] if self.seed is None else self.seed

    @override
    def check(self, run: Coordinator) -> None:
        if not self.state.get("done"):
            self.event_schedule.check(type(self).__name__, run.clock)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not Coordinator.of(trainer).smoke_test and self.event_schedule.unfinished(self.state):
            warnings.warn(f"Training stopped at step {trainer.global_step}, before {self} had finished.", stacklevel=1)
