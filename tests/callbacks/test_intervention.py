"""Interventions of a user's own, and the independence of all the callbacks."""

import pytest
import pytorch_lightning as pl
import torch
from callback_support import (
    Resumable,
    Task,
    assert_equal,
    assert_same_model,
    assert_zero_outside_masks,
    fit,
    steps,
    watch,
)
from torch import nn

from lightning_interventions import masks
from lightning_interventions.callbacks import Intervention, NoiseSchedule, Pruning, Regrowth
from lightning_interventions.errors import InterventionError


class Jitter(Intervention):
    def __init__(self, **times):
        super().__init__(**times, seed=0)

    def on_event(self, run):
        self.state.setdefault("steps", []).append(run.step)
        for parameter in run.model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))

    def metrics(self, totals):
        totals["jitters"] = len(self.state.get("steps", []))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({"every": 4}, [4, 8]),
        ({"at": 0, "every": "1ep"}, [0, 6]),
        ({"at": "50%"}, [6]),
        ({"every": 2, "until": 4}, [2, 4]),
    ],
)
def test_events_come_when_asked_for_and_leave_masks_and_the_global_generator_alone(times, expected):
    fit(Task(), [])
    after_a_plain_fit = torch.get_rng_state()
    check = watch(on_train_batch_start=lambda trainer, model: assert_zero_outside_masks(model))
    trainer = fit(Task(), [jitter := Jitter(**times), Pruning(0.5), check])
    assert jitter.state["steps"] == expected
    assert trainer.callback_metrics["interventions/jitters"] == len(expected)
    assert_equal(torch.get_rng_state(), after_a_plain_fit)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_it_resumes_exactly_under_lightnings_own_strategy(step, tmp_path):
    saving = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit(whole := Task(), [Jitter(every=3), saving], Resumable(), max_steps=6, enable_checkpointing=True)
    fit(resumed := Task(), [jitter := Jitter(every=3)], Resumable(), tmp_path / f"step={step}.ckpt", max_steps=6)
    assert_same_model(resumed, whole)
    assert jitter.state["steps"] == [3]


def test_progress_travels_through_lightnings_state_dict():
    fit(Task(), [used := Pruning(0.5, at=2)])
    (fresh := Pruning(0.5, at=2)).load_state_dict(used.state_dict())
    assert steps(fresh) == [2] and fresh.state_key == used.state_key == "Pruning(sparsity=0.5, at=2)"


def test_overriding_lightnings_hooks_without_calling_the_base_stalls_nothing():
    hooks = (
        "setup",
        "on_fit_start",
        "on_train_batch_start",
        "on_before_optimizer_step",
        "on_train_batch_end",
        "teardown",
    )
    careless = type("Careless", (Pruning,), dict.fromkeys(hooks, lambda *args, **kwargs: None))
    fit(model := Task(), [pruning := careless(0.5, at=3)])
    assert steps(pruning) == [3]
    assert_zero_outside_masks(model)


@pytest.mark.parametrize(
    ("callback", "cause"),
    [(Jitter(), "has no event"), (type("Own", (Jitter,), {"state_dict": lambda self: {}})(every=2), "super")],
)
def test_a_slip_that_would_lose_events_is_an_error(callback, cause):
    with pytest.raises(InterventionError, match=cause):
        fit(Task(), [callback])


def test_waiting_for_gradients_delays_no_prune_of_other_weights():
    def first_masks(*others):
        seen = []
        note = watch(on_train_batch_start=lambda trainer, model: seen.append(list(masks(model))))
        fit(Task(), [Pruning(fraction=0.5, include="net.0"), *others, note], max_steps=1)
        return seen[0]

    assert first_masks(Pruning(0.5, score="snip", include="net.4")) == first_masks() == ["net.0.weight"]


def test_random_growth_does_not_depend_on_the_other_callbacks():
    def grown(*others):
        fit(
            model := Task(),
            [Pruning(0.9), Regrowth(0.5, score="random", seed=1, include="net.2"), *others],
            max_steps=1,
        )
        return masks(model)["net.2.weight"]

    assert_equal(grown(Regrowth(0.1, score="random", include="net.0")), grown())


def test_a_score_that_draws_leaves_dropout_alone():
    def trained(score):
        model = Task(nn.Sequential(nn.Dropout(), nn.Linear(8, 4)).requires_grad_(True))
        torch.manual_seed(0)
        nn.init.normal_(model.net[1].weight), nn.init.zeros_(model.net[1].bias)
        fit(model, [Pruning(0.5, at=2, score=score)])
        return model

    assert_same_model(trained(lambda name, weight: weight.abs() + 0 * torch.rand(1)), trained("magnitude"))


def test_noise_at_one_module_does_not_depend_on_noise_at_another_or_at_another_time():
    def first_layers_noise(*others):
        model, seen = Task(), []
        model.net[1].register_forward_hook(lambda _, inputs, output: seen.append(output - inputs[0].relu()))
        fit(model, [NoiseSchedule(0.5, sites="net.1", seed=3), *others], max_steps=2)
        return seen[0]

    others = [NoiseSchedule(0.1, sites="net.3", seed=3), NoiseSchedule(0.2, at=1, seed=3)]
    assert_equal(first_layers_noise(*others), first_layers_noise())


@pytest.mark.parametrize(
    ("scheduler", "interval"),
    [
        (lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12), "step"),
        (lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "epoch"),
    ],
)
@pytest.mark.parametrize("rewind", [0, 6])
def test_each_lottery_round_repeats_the_schedule_from_the_rewind_point(scheduler, interval, rewind):
    class Scheduled(Task):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": scheduler(optimizer), "interval": interval}]

    seen, length = [], 12 - rewind
    note = watch(
        on_before_optimizer_step=lambda t, _: seen.append(
            [t.optimizers[0].param_groups[0][key] for key in ("lr", "momentum")]
        )
    )
    fit(Scheduled(), [Pruning(fraction=0.2, at=12, every=length, rewind=rewind), note], max_steps=12 + 2 * length)
    assert seen == seen[:12] + 2 * seen[rewind:12] and seen[0] != seen[11]


def test_a_scheduler_that_is_told_the_epoch_cannot_be_rewound():
    class Told(torch.optim.lr_scheduler.ConstantLR):
        def step(self, epoch=0): ...

    class Scheduled(Task):
        def configure_optimizers(self):
            scheduler = Told(optimizer := super().configure_optimizers())
            scheduler.__class__ = type("Told", (Told,), {"step": lambda self, epoch: None})
            return [optimizer], [scheduler]

    with pytest.raises(InterventionError, match="Told is told the epoch"):
        fit(Scheduled(), [Pruning(0.5, at=4, rewind=0)])


def test_each_run_starts_from_the_state_that_the_constructor_set():
    jitter = Jitter(every=4)
    jitter.state.update(steps=["first"], done="mine")
    for _ in range(2):
        fit(Task(), [jitter])
        assert jitter.state == {"steps": ["first", 4, 8], "done": "mine"}


def test_progress_in_version_1_is_read():
    stored = {"format_version": 1, "seed": 7, "ticks": 1, "done": True, "history": [{"step": 2}]}
    (pruning := Pruning(0.5, at=2)).load_state_dict(stored)
    assert (steps(pruning), pruning.run_seed, pruning.progress["done"]) == ([2], 7, True)
