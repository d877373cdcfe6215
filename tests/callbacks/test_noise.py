import copy
import math
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from callback_support import (
    QUIET,
    Task,
    assert_equal,
    assert_same_model,
    fit,
    loader,
    mlp,
    unsized_loader,
    watch,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_interventions import stress
from lightning_interventions.callbacks import Modulation, NoiseSchedule
from lightning_interventions.errors import InterventionError
from lightning_interventions.reproducibility.preserve import preserve_state


class Probe(Task):
    """Passes a constant through one ReLU twice in each step, and records what comes out."""

    def __init__(self):
        super().__init__(nn.Sequential(nn.ReLU(inplace=True)))
        self.weight = nn.Parameter(torch.zeros(1))
        self.trained, self.validated = [], []

    def forward(self, inputs):
        return torch.stack([self.net(torch.full((20_000,), -1.0)) for _ in range(2)])

    def training_step(self, batch, batch_idx):
        self.trained.append(self(batch))
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        self.validated.append(self(batch))

    def val_dataloader(self):
        return loader(2)


@pytest.mark.parametrize(
    ("noise", "options", "expected"),
    [
        (NoiseSchedule(0.5, 0.0), {}, [0.5, 0.5, 0.25, 0.25, 0, 0]),
        (NoiseSchedule(0.5, 0.0), {"max_steps": 5}, [0.5, 0.5, 0.25, 0.25, 0]),
        (NoiseSchedule(0.5, 0.0), {"max_epochs": 1}, [0.5, 0.5]),
        (NoiseSchedule(0.5, 0.0), {"data": unsized_loader(), "max_epochs": 2}, [0.5] * 6 + [0] * 6),
        (NoiseSchedule(0.5, 0.0, interval="step"), {}, [0.5, 0.4, 0.3, 0.2, 0.1, 0]),
        (NoiseSchedule(0.4, 0.2, at="1ep"), {}, [0, 0, 0.4, 0.4, 0.2, 0.2]),
        (
            NoiseSchedule(1, 0.2, schedule="cosine", interval="step", at=1, until=5),
            {},
            [0, 1, 0.8, 0.4, 0.2, 0.2],
        ),
        (NoiseSchedule(schedule=lambda progress: progress**2), {}, [0, 0, 0.25, 0.25, 1, 1]),
    ],
)
def test_the_measured_deviation_follows_the_schedule(noise, options, expected):
    model = Probe()
    fit(model, [noise], **{"data": loader(2), "max_epochs": 3, **options})
    assert [float(output.std()) for output in model.trained] == pytest.approx(expected, rel=0.02)
    assert model.validated and not any(output.any() for output in model.validated)
    assert not model.train()(None).any()


def test_every_call_batch_and_callback_draws_afresh():
    model = Probe()
    fit(model, [NoiseSchedule(0.3), NoiseSchedule(0.4)], loader(2))
    draws = torch.cat(model.trained)
    torch.testing.assert_close(draws.cov() / 0.25, torch.eye(8), atol=0.04, rtol=0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_order_is_activation_then_noise_then_damping(order):
    noisy, both = Probe(), Probe()
    fit(noisy, [NoiseSchedule(0.5, seed=1)], max_steps=1)
    fit(both, [NoiseSchedule(0.5, seed=1), Modulation(0.7, "tanh")][::order], max_steps=1)
    torch.testing.assert_close(both.trained[0], 0.7 * (math.tanh(-1) + noisy.trained[0]))


def test_a_stress_test_meets_the_same_draws_each_time_and_leaves_training_alone():
    clean, stressed = Probe(), Probe()
    fit(clean, [NoiseSchedule(0.1, seed=0)])
    fit(stressed, [NoiseSchedule(0.1, evaluation=2.0, seed=0)], num_sanity_val_steps=0)
    assert_equal(stressed.trained, clean.trained)
    first, second, *later = stressed.validated
    assert float(first.std()) == pytest.approx(2, rel=0.02)
    assert not torch.equal(first, second)
    assert_equal(later, [first, second])
    trainer = pl.Trainer(callbacks=[NoiseSchedule(0, evaluation=2.0, seed=0)], **QUIET)
    assert_equal(trainer.predict(Probe(), loader(2)), [first, second])


def test_stress_needs_no_trainer_and_scales_the_same_draws():
    model = Probe().eval()
    with stress(model, 0.5):
        small, again = model(None), model(None)
    with stress(model, 2.0):
        assert_equal(model(None), 4 * small)
    assert float((small - again).std()) == pytest.approx(0.5 * math.sqrt(2), rel=0.02)
    assert not model(None).any()


def test_extra_passes_and_copies_shift_nothing():
    def diagnose(trainer, model):
        with preserve_state(model):
            for size in (16, 5):
                torch.autograd.grad(model(torch.randn(size, 8)).sum(), list(model.parameters()))
        duplicate, inputs = copy.deepcopy(model.net), torch.ones(2, 8)
        assert_equal(duplicate(inputs), duplicate(inputs))

    plain, diagnosed = Task(), Task()
    fit(plain, [NoiseSchedule(0.5)])
    before, after = (watch(on_train_batch_start=diagnose, on_train_batch_end=diagnose) for _ in range(2))
    fit(diagnosed, [before, NoiseSchedule(0.5), after])
    assert_same_model(diagnosed, plain)


def test_noise_leaves_the_global_generator_alone():
    states = []
    for callbacks in ([], [NoiseSchedule(0.5)]):
        fit(Task(), callbacks)
        states.append(torch.get_rng_state())
    assert_equal(*states)


def shared_relu():
    net = mlp()
    net[2], net[3], net[4] = nn.Linear(16, 16), net[1], nn.Linear(16, 4)
    return net


SEGMENTS = {
    "one": lambda net, inputs, run: run(net, inputs),
    "two": lambda net, inputs, run: run(net[3:], run(net[:3], inputs)),
    "the second call alone": lambda net, inputs, run: run(net[2:], net[:2](inputs)),
    "nested": lambda net, inputs, run: run(lambda values: run(net[2:], net[:2](values)), inputs),
    "two views": lambda net, inputs, run: run(net, inputs) * run(net, -inputs),
}


class Segmented(Task):
    def __init__(self, segments, run):
        super().__init__(shared_relu())
        self.segments, self.run = segments, run

    def forward(self, inputs):
        return self.segments(self.net, inputs.requires_grad_(), self.run)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("segments", SEGMENTS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_with_the_same_noise(reentrant, segments):
    plain = Segmented(SEGMENTS[segments], lambda part, values: part(values))
    recomputed = Segmented(SEGMENTS[segments], partial(checkpoint, use_reentrant=reentrant))
    for model in (plain, recomputed):
        fit(model, [NoiseSchedule(0.5)], max_steps=3)
    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict())


def test_a_recomputation_that_fits_two_calls_is_refused():
    model = Segmented(
        lambda net, inputs, run: run(net, inputs) * run(net, inputs), partial(checkpoint, use_reentrant=False)
    )
    with pytest.raises(InterventionError, match=r"net\.1 met the same values twice"):
        fit(model, [NoiseSchedule(0.5)])


def test_noise_follows_the_trainers_stage_and_not_the_modules_flags():
    def probe(trainer, model):
        assert_equal(model(inputs), model(inputs))

    inputs, in_training_mode, in_evaluation_mode = torch.ones(2, 8), Task(), Task().eval()
    fit(in_training_mode, [NoiseSchedule(0.5, seed=1)])
    hooks = dict.fromkeys(["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"], probe)
    fit(in_evaluation_mode, [watch(**hooks), NoiseSchedule(0.5, seed=1)])
    assert_same_model(in_evaluation_mode, in_training_mode)
