"""The one pipeline that all of a Trainer's intervention callbacks share.

It runs their events in a fixed order, keeps the masks in force, and holds their progress, so that neither the
order of the callbacks nor an earlier run can change a result.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_interventions._compat.spawning import hand_back
from lightning_interventions._compat.wrapping import wrap
from lightning_interventions.activations.hook_points import close_neutral_sites
from lightning_interventions.activations.modulation import neutralise
from lightning_interventions.checkpoints.formats import FORMAT_VERSION, require_readable
from lightning_interventions.checkpoints.restore import KEY, drop_absent_modules, load_model, save_model
from lightning_interventions.errors import InterventionError
from lightning_interventions.sparsity.masks import weights
from lightning_interventions.sparsity.summary import sparsity, zero_share

from .averages import averages, mask_averages
from .clock import Clock
from .masked_step import MaskedStep, lift_stale_masks
from .participant import Participant
from .schedule import State

_SHARDING = ("FSDP", "DeepSpeed", "ModelParallel")


class Coordinator:
    clock: Clock
    """The present moment, from a fit's first batch on."""
    model: Any = None

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.participants: list[Participant] = []
        self.batch_idx = 0
        self.fitting = False
        self.cleanup: ExitStack | None = None
        """Undone when the present `fit`, `validate`, `test` or `predict` ends."""
        self._step: MaskedStep | None = None
        self._states: dict[str, State] = {}
        self._held: dict[str, Tensor] = {}
        self._last_fit: tuple[Any, dict[str, State], dict[str, Tensor]] = (None, {}, {})
        # Callback hooks miss weights-only checkpoints, and may run before other callbacks' edits.
        wrap(trainer._checkpoint_connector, "dump_checkpoint", self._save)
        wrap(trainer._checkpoint_connector, "restore_model", self._load)

    @classmethod
    def of(cls, trainer: Any) -> "Coordinator":
        if "_intervention_pipeline" not in vars(trainer):
            trainer._intervention_pipeline = cls(trainer)
        return trainer._intervention_pipeline

    def setup(self, fitting: bool) -> None:
        trainer = self.trainer
        if any(word in kind.__name__ for kind in type(trainer.strategy).__mro__ for word in _SHARDING):
            raise InterventionError(
                f"{type(trainer.strategy).__name__} keeps sharded weights; interventions need whole ones. "
                "Use one device or DDP."
            )
        found = [callback for callback in trainer.callbacks if isinstance(callback, Participant)]
        if len(set(map(id, found))) < len(found):
            raise InterventionError("One callback object is listed twice. To act twice, create two.")
        self.participants = sorted(found, key=lambda participant: (participant.stage, participant.identity))
        seen: Counter[str] = Counter()
        for participant in self.participants:
            seen[participant.identity] += 1
            participant.occurrence = seen[participant.identity]
            participant.leads = participant is found[0]
        self.model, self.fitting = trainer.lightning_module, fitting
        # Only the same Trainer carrying on with the same model keeps its progress.
        fitted, self._states, self._held = self._last_fit
        if fitted is not self.model or (fitting and trainer.global_step == 0):
            self._states, self._held = {}, {}
        if fitting:
            self._last_fit = (self.model, self._states, self._held)
        self._hand_out_states()

    def open(self) -> None:
        """Attach to the model. Layers may be built after `setup`, so this waits until the stage starts."""
        if self.cleanup is not None:
            return
        self.cleanup = ExitStack()
        self.cleanup.callback(close_neutral_sites, self.model)
        seed = self.trainer.strategy.broadcast(torch.initial_seed())
        if self.fitting:
            lift_stale_masks(self.model)
            hand_back(self.trainer, lambda: self._save(lambda: {"state_dict": {}, "callbacks": {}}), self._take_back)
        for participant in self.participants:
            participant.state.setdefault("seed", seed)
            participant.attach(self, self.cleanup)

    def close(self) -> None:
        cleanup, self.cleanup = self.cleanup, None
        step, self._step = self._step, None
        if step is not None:
            step.close()
            step.enforce()
        if cleanup is not None:
            cleanup.close()

    @property
    def step(self) -> MaskedStep:
        assert self._step is not None
        return self._step

    @property
    def smoke_test(self) -> bool:
        """Whether the run is `fast_dev_run`, which should not fail for being short."""
        return bool(self.trainer.fast_dev_run)

    def before_batch(self, batch_idx: int) -> None:
        self._enter_batch(batch_idx)
        self._run_events(self.participants)

    def _enter_batch(self, batch_idx: int) -> None:
        self.clock, self.batch_idx = Clock.before(self.trainer, batch_idx), batch_idx
        if self._step is None:
            self._step = MaskedStep(self.model, self.trainer.optimizers, self._held)
            mask_averages(self.trainer, self._step.weights)
            for participant in () if self.smoke_test else self.participants:
                participant.check(self)

    def after_backward(self) -> None:
        if self._step is not None and not self.model.automatic_optimization:
            if self._scorers():
                self._step.hold_inactive_gradients()
            self._step.mask_gradients(self._step.weights)

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step is None:
            return
        if scorers := self._scorers():
            scaler = getattr(self.trainer.precision_plugin, "scaler", None)
            gradients = self._step.dense_gradients(optimizer, scaler)
            overflowed = scaler is not None and self._overflowed(gradients)
            # A step that the model skipped has no gradients, and would leave the choice to the tie rule.
            if gradients and not overflowed:
                for scorer in scorers:
                    scorer.observe(self, optimizer, gradients)
        # Here fall the events that waited for a gradient, and those between two optimizers' steps.
        if scorers or not self.model.automatic_optimization:
            self._run_events([participant for participant in self.participants if participant.changes_masks])
        self._step.before_update(optimizer)

    def after_batch(self, batch_idx: int) -> None:
        if self._step is None:  # a resume can begin with the end of the batch that was saved
            self._enter_batch(batch_idx)
        self.step.after_batch()
        trainer, clock = self.trainer, self.clock
        ends_epoch = trainer.is_last_batch or batch_idx + 1 == trainer.num_training_batches
        last_step = clock.max_steps is not None and trainer.global_step >= clock.max_steps
        if last_step or (ends_epoch and trainer.current_epoch + 1 == clock.max_epochs):
            # No batch follows, so what is due at the very end happens now, before validation and checkpoints.
            clock = Clock.before(trainer, batch_idx + 1)
            epoch = Fraction(trainer.current_epoch + 1) if ends_epoch else clock.epoch
            self.clock = replace(clock, epoch=epoch, final=True)
            self._run_events(self.participants)

    def metrics(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        if any(weight.mask is not None for weight in weights(self.model)):
            totals.update(sparsity=sparsity(self.model), zeros=zero_share(self.model))
        for participant in self.participants:
            participant.report(totals)
        return {f"interventions/{name}": float(value) for name, value in totals.items()}

    def log_event(self) -> None:
        # `self.log` would drop an event that falls between two logging steps.
        if self.trainer.loggers and self.trainer.is_global_zero:
            metrics = self.metrics()
            for logger in self.trainer.loggers:
                logger.log_metrics(metrics, step=self.clock.step)

    def _scorers(self) -> list[Participant]:
        if self.clock.step != self.trainer.global_step:
            self.clock = replace(self.clock, step=self.trainer.global_step)
        return [participant for participant in self.participants if participant.wants_gradients(self)]

    def _overflowed(self, gradients: dict[str, Tensor]) -> bool:
        finite = all(gradient.isfinite().all() for gradient in gradients.values())
        return not self.trainer.strategy.reduce_boolean_decision(finite, all=True)

    def _run_events(self, participants: list[Participant]) -> None:
        for participant in participants:
            participant.prepare(self)
        blocked = False
        for participant in participants:
            # A mask event that waits for gradients keeps its turn.
            blocked = blocked or participant.waits(self)
            if not (blocked and participant.changes_masks):
                participant.act(self)

    def _hand_out_states(self) -> None:
        for participant in self.participants:
            participant.state = self._states.setdefault(participant.key, {})

    def _save(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = dump(*args, **kwargs)
        save_model(self.trainer.lightning_module, checkpoint, in_force=self._step is not None)
        if "callbacks" in checkpoint and self.trainer.lightning_module is self.model:
            checkpoint[KEY]["held_gradients"] = dict(self._held)
            for participant in self.participants:
                state = deepcopy(self._states.get(participant.key, {}))
                checkpoint["callbacks"][participant.key] = {**state, "format_version": FORMAT_VERSION}
        return checkpoint

    def _load(self, restore_model: Callable[[], None]) -> None:
        checkpoint = self.trainer._checkpoint_connector._loaded_checkpoint
        if not checkpoint:
            return restore_model()
        self._adopt(checkpoint, restore_model)

    @classmethod
    def _take_back(cls, trainer: Any, checkpoint: dict[str, Any]) -> None:
        """In the main process, take over from the worker that ran the fit."""
        pipeline = cls.of(trainer)
        pipeline.setup(fitting=True)
        drop_absent_modules(pipeline.model, checkpoint)
        pipeline._adopt(checkpoint, lambda: None)
        close_neutral_sites(pipeline.model)

    def _adopt(self, checkpoint: dict[str, Any], load_weights: Callable[[], None]) -> None:
        load_model(self.trainer.lightning_module, checkpoint, load_weights)
        for average in averages(self.trainer):
            neutralise(average)
        self._held.clear()
        self._held.update(checkpoint.get(KEY, {}).get("held_gradients", {}))
        self._states.clear()
        for participant in self.participants:
            if state := checkpoint.get("callbacks", {}).get(participant.key):
                require_readable(state)
                self._states[participant.key] = deepcopy(state)
        self._hand_out_states()
