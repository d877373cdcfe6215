"""The callbacks under each of the Trainer's ways to step, and beside Lightning's own callbacks."""

import csv
import itertools

import pytest
import pytorch_lightning as pl
import torch
from callback_support import (
    QUIET,
    Task,
    assert_equal,
    assert_same_model,
    assert_zero_outside_masks,
    fit,
    inactive,
    loader,
    mlp,
    moving_average,
    sgd,
    steps,
    unsized_loader,
    watch,
)
from pytorch_lightning.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner
from torch import nn

from lightning_interventions import masks, modulations, restore
from lightning_interventions.callbacks import Modulation, NoiseSchedule, Phase, Pruning, Regrowth
from lightning_interventions.phases import phases


def fp16():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))


class TwoOptimizers(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return sgd(self.net[:2].parameters()), sgd(self.net[2:].parameters())

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()


SETUPS = {
    "bf16-mixed": lambda: (Task(), {"precision": "bf16-mixed"}),
    "bf16-true": lambda: (Task().bfloat16(), {"precision": "bf16-true"}),
    "fp16-mixed": lambda: (Task(), {"plugins": [fp16()]}),
    "fp16-true": lambda: (Task().half(), {"precision": "16-true"}),
    "fp64": lambda: (Task(), {"precision": "64-true"}),
    "accumulation": lambda: (Task(), {"accumulate_grad_batches": 4}),
    "two optimizers": lambda: (TwoOptimizers(), {}),
    "barebones": lambda: (Task(), {"barebones": True}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_events_fire_once_at_the_stated_step(setup):
    model, options = SETUPS[setup]()
    events = [Pruning(fraction=0.75, at=3), Regrowth(0.25, at=5), Regrowth.rigl(at=5, every=2, until=10)]
    check = watch(
        on_train_batch_end=lambda trainer, model: trainer.global_step > 3 and assert_zero_outside_masks(model)
    )
    fit(model, [check, *events, NoiseSchedule(0.1), Modulation(0.9, "tanh", at=2)], max_steps=12, **options)
    assert [steps(callback) for callback in events] == [[3], [5], [7, 9]]
    assert list(inactive(model).values()) == [72, 108, 27]


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflowed_step_defers_an_event_that_needs_its_gradient(fused):
    class Overflows(Task):
        def loss(self, batch):
            return super().loss(batch) * (1e30 if self.global_step in (3, 4) else 1)

    model = Overflows(optimizer=lambda parameters: torch.optim.Adam(parameters, fused=fused))
    events, plugin = [Pruning(0.75, at=4), Regrowth.rigl(every=4, until=12)], fp16()
    fit(model, events, plugins=[plugin])
    assert plugin.scaler.get_scale() == 64
    assert [steps(callback) for callback in events] == [[4], [5, 8]]
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert list(inactive(model).values()) == [96, 144, 36]


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_skipped_step_defers_an_event_that_needs_its_gradient():
    class Skips(Task):
        def training_step(self, batch, batch_idx):
            return None if self.global_step == 3 else self.loss(batch)

    rewiring = Regrowth.rigl(every=4, until=8)
    fit(Skips(), [Pruning(0.75), rewiring])
    (event,) = rewiring.history
    assert event["zero_score_births"] == 0 < event["births"]


def test_scores_are_unscaled_for_a_fused_optimizer_too():
    def summed(fused):
        regrowth, seen = Regrowth(0.5, at=6), []
        record = watch(
            on_train_batch_end=lambda *_: seen.append(regrowth.state.get("gradients", {}).get("sums", {}).copy())
        )
        model = Task(optimizer=lambda parameters: torch.optim.SGD(parameters, fused=fused))
        fit(model, [Pruning(0.5), regrowth, record], plugins=[fp16()])
        return seen[0]["net.0.weight"]

    torch.testing.assert_close(summed(True), summed(False))


@pytest.mark.parametrize(
    ("at", "options", "step"),
    [
        ("1ep", {}, 6),
        ("1.5ep", {}, 9),
        ("30%", {}, 4),
        ("50%", {"max_steps": 8}, 4),
        ("50%", {"max_steps": 100, "max_epochs": 2}, 6),
        ("1ep", {"accumulate_grad_batches": 4}, 2),
        ("75%", {"accumulate_grad_batches": 4}, 3),
        ("1ep", {"data": unsized_loader()}, 6),
        ("50%", {"data": unsized_loader(), "max_steps": 8}, 4),
        ("2ep", {"data": unsized_loader()}, 12),
    ],
)
def test_times_in_epochs_and_shares(at, options, step):
    pruning = Pruning(0.5, at=at)
    fit(Task(), [pruning], **options)
    assert steps(pruning) == [step]


def test_epochs_stay_exact_when_the_steps_in_them_vary():
    by_epoch, by_step, two = Pruning(0.5, at="2ep"), Pruning(0.6, at=13), Pruning(0.5, at="1ep")
    fit(Task(), [by_epoch, by_step, GradientAccumulationScheduler({0: 3, 1: 1})], max_epochs=3)
    fit(TwoOptimizers(), [two])
    assert [steps(callback) for callback in (by_epoch, by_step, two)] == [[8], [13], [12]]


def test_a_prune_at_the_very_end_reaches_the_last_checkpoint(tmp_path):
    model, checkpoint = Task(), ModelCheckpoint(tmp_path)
    fit(model, [Pruning(0.75, at="100%"), checkpoint], enable_checkpointing=True)
    assert_zero_outside_masks(model)
    assert_same_model(restore(Task(), checkpoint.best_model_path), model)


def test_the_order_of_the_callbacks_changes_nothing():
    def callbacks():
        return [
            Pruning(0.5, at=2, score="random"),
            Pruning(fraction=0.3, at=2),
            Regrowth(0.4, at=2),
            NoiseSchedule(0.3),
            NoiseSchedule(0.1),
            Modulation(0.8, "tanh", at=2),
            Modulation(0.9, "gelu", at=2),
        ]

    reference = Task()
    fit(reference, callbacks(), max_steps=4)
    for order in itertools.islice(itertools.permutations(range(7)), 719, None, 480):
        model, listed = Task(), callbacks()
        fit(model, [listed[index] for index in order], max_steps=4)
        assert_same_model(model, reference)


def test_a_regrowth_waits_for_a_prune_that_waits_for_gradients():
    model = Task()
    fit(model, [Regrowth(0.5, score="random"), Pruning(0.5, score="snip")], max_steps=1)
    assert list(inactive(model).values()) == [32, 48, 12]


def test_equal_callbacks_each_act_even_from_configure_callbacks():
    class Configured(Task):
        def configure_callbacks(self):
            return [Pruning(fraction=0.5, at=2), Pruning(fraction=0.5, at=2)]

    configured, listed = Configured(), Task()
    fit(configured, [])
    fit(listed, configured.configure_callbacks())
    assert inactive(configured)["net.0.weight"] == inactive(listed)["net.0.weight"] == 96


def test_layers_built_in_setup_are_found():
    class Late(Task):
        def configure_model(self):
            self.net = mlp()

    model = Late(nn.Identity())
    fit(model, [Pruning(0.5), Modulation(0.5)])
    assert (len(masks(model)), len(modulations(model))) == (3, 2)


def swa_state_allowed():
    """On torch 2.7, SWALR puts one of its own methods in its state."""
    return torch.serialization.safe_globals([getattr, torch.optim.swa_utils.SWALR])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("averaging", [lambda: moving_average(), lambda: StochasticWeightAveraging(0.05, 1)])
def test_averaged_weights_are_sparse_and_modulated_in_the_model_and_its_checkpoints(averaging, first, tmp_path):
    def run(**options):
        model, ours = Task(), [Pruning(0.75, at=8), Modulation(0.5, at=2)]
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, enable_version_counter=False)
        callbacks = [averaging(), *ours] if first else [*ours, averaging()]
        fit(model, [*callbacks, saving], max_epochs=3, enable_checkpointing=True, **options)
        return model

    model = run()
    assert_zero_outside_masks(model)
    with swa_state_allowed():
        saved = torch.load(tmp_path / "epoch=1.ckpt", weights_only=True)["state_dict"]
    assert int((saved["net.0.weight"] == 0).sum()) == 96
    assert modulations(restore(Task(), saved)) == modulations(model) != {}
    with swa_state_allowed():
        assert_same_model(run(ckpt_path=tmp_path / "epoch=1.ckpt"), model)


def test_the_epoch_that_swa_adds_for_batchnorm_is_no_part_of_the_run():
    model, sigmas = Task(mlp().insert(1, nn.BatchNorm1d(16))), []
    events = [Pruning(0.5, at="50%"), Pruning(0.75, at="100%"), Pruning(fraction=0.1, at="1ep", every="1ep")]
    noise = NoiseSchedule(0.4, 0.0)
    record = watch(on_train_epoch_end=lambda *_: sigmas.append(noise.sigma))
    fit(model, [StochasticWeightAveraging(0.05, 1), *events, noise, record], max_epochs=3)
    assert [steps(callback) for callback in events] == [[9], [18], [6, 12]]
    assert sigmas == [0.4, 0.2, 0, 0]
    assert_zero_outside_masks(model)


def test_validation_with_averaged_weights_sees_the_zeros():
    class Validated(Task):
        def val_dataloader(self):
            return loader(1)

        def validation_step(self, batch, batch_idx):
            self.log("zeros", (self.net[0].weight == 0).sum().float())

    trainer = fit(Validated(), [moving_average(), Pruning(0.75, at=8)])
    assert trainer.callback_metrics["zeros"] == 96


def test_a_weight_that_no_optimizer_owns_stays_masked():
    class Drifting(Task):
        def configure_optimizers(self):
            return sgd(self.net[2:].parameters())

        def on_after_backward(self):
            self.net[0].weight.data += 0.01

    check = watch(on_train_batch_end=lambda trainer, model: assert_zero_outside_masks(model))
    fit(Drifting(), [Pruning(0.75), check])


def test_weights_that_a_later_callback_puts_in_the_checkpoint_are_masked(tmp_path):
    dense = Task().state_dict()
    swap = watch()
    swap.on_save_checkpoint = lambda trainer, model, checkpoint: checkpoint.update(state_dict=dict(dense))
    model = Task()
    fit(model, [Pruning(0.75), swap]).save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]
    assert_equal(saved["net.0.weight"], dense["net.0.weight"] * masks(model)["net.0.weight"])
    assert dense["net.0.weight"].all()


def test_a_learning_rate_search_uses_up_no_event(tmp_path):
    model, pruning = Task(), Pruning(fraction=0.5, at=2)
    trainer = pl.Trainer(callbacks=[pruning, NoiseSchedule(0.1)], max_epochs=2, default_root_dir=tmp_path, **QUIET)
    Tuner(trainer).lr_find(model, loader(), num_training=5, update_attr=False)
    assert not masks(model)
    trainer.fit(model, loader())
    assert (steps(pruning), inactive(model)["net.0.weight"]) == ([2], 64)


def test_only_one_shot_events_start_a_phase():
    callbacks = [
        Pruning(0.5, at=1),
        Pruning(0.8, at=1, until=5, every=2),
        Regrowth.rigl(at=2, every=2),
        Regrowth(0.1, at=4),
        NoiseSchedule(0.1, at=6),
        Modulation(0.5, at=7, until=8),
        Phase(at=10, reason="fine-tuning"),
    ]
    assert [tuple(boundary.values()) for boundary in phases(fit(Task(), callbacks)).boundaries] == [
        (1, "pruning"),
        (4, "regrowth"),
        (6, "noise"),
        (7, "modulation"),
        (8, "modulation removed"),
        (10, "fine-tuning"),
    ]


def test_each_event_is_logged_between_logging_steps_and_printed_on_request(tmp_path, capsys):
    logger = CSVLogger(tmp_path)
    trainer = fit(Task(), [Pruning(0.75, at=2, verbose=True), Regrowth(0.5, at=3)], logger=logger, max_epochs=1)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        columns = ["step", *(f"interventions/{name}" for name in ("sparsity", "births", "deaths"))]
        rows = [[float(row[column]) for column in columns] for row in csv.DictReader(file)]
    assert rows == [[2, 0.75, 0, 276], [3, 0.375, 138, 276], [5, 0.375, 138, 276]]
    assert trainer.callback_metrics["interventions/zeros"] == pytest.approx(138 / 400)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["net.2.weight", "12x16", "192", "48", "75.00%"] in printed
    assert ["total", "368", "92", "75.00%"] in printed


def test_an_early_stop_before_an_event_is_reported():
    stop = watch(on_train_batch_end=lambda trainer, model: setattr(trainer, "should_stop", True))
    with pytest.warns(UserWarning, match=r"stopped at step 1, before Pruning\(sparsity=0.5, at=5\)"):
        fit(Task(), [Pruning(0.5, at=5), stop])


def test_fast_dev_run_is_not_refused_for_being_short():
    assert fit(Task(), [Pruning(0.5), Regrowth.rigl(), Pruning(0.9, at="1ep")], fast_dev_run=True).global_step == 1
