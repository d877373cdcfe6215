import copy
import math
from fractions import Fraction

import pytest
import torch
from callback_support import (
    Task,
    Trace,
    adam,
    assert_equal,
    assert_zero_outside_masks,
    batch_gradients,
    best,
    fit,
    inactive,
    loader,
    mlp,
    sgd,
    steps,
    watch,
)
from torch import nn
from torch.nn.utils import prune

from lightning_interventions import masks
from lightning_interventions.callbacks import Pruning
from lightning_interventions.phases import phases

NAMES = ["net.0.weight", "net.2.weight", "net.4.weight"]


@pytest.mark.parametrize("allocation", ["layer", "global"])
def test_magnitude_masks_equal_torchs(allocation):
    model, reference = Task(), mlp()
    fit(model, [Pruning(0.75, allocation=allocation)])
    layers = [(layer, "weight") for layer in reference[::2]]
    if allocation == "global":
        prune.global_unstructured(layers, prune.L1Unstructured, amount=0.75)
    else:
        for layer in layers:
            prune.l1_unstructured(*layer, amount=0.75)
    assert_equal(list(masks(model).values()), [layer.weight_mask.bool() for layer, _ in layers])


@pytest.mark.parametrize("optimizer", [sgd, adam])
def test_training_equals_a_reparametrised_model_with_clipping(optimizer):
    """In torch's `weight_orig * mask`, inactive gradients are zero, so they are outside the norm."""
    model, reference = Task(optimizer=optimizer), Task(optimizer=optimizer)
    for layer in reference.net[::2]:
        prune.l1_unstructured(layer, "weight", amount=0.75)
    each_step = watch(on_train_batch_end=lambda trainer, model: assert_zero_outside_masks(model))
    fit(model, [each_step, Pruning(0.75)], gradient_clip_val=0.01)
    fit(reference, [], gradient_clip_val=0.01)
    for ours, theirs in zip(model.net[::2], reference.net[::2], strict=True):
        torch.testing.assert_close(ours.weight, theirs.weight_orig * theirs.weight_mask)


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "Adafactor", "Rprop", "LBFGS", "Muon"])
def test_old_momentum_and_coupled_updates_cannot_revive_a_weight(kind):
    if not hasattr(torch.optim, kind):
        pytest.skip(f"this torch has no {kind}")
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(kind, {})
    model = Task(optimizer=lambda ps: getattr(torch.optim, kind)([p for p in ps if p.ndim == 2], lr=0.05, **options))
    check = watch(
        on_train_batch_end=lambda trainer, model: trainer.global_step > 3 and assert_zero_outside_masks(model)
    )
    fit(model, [check, Pruning(0.5, at=3)])
    assert inactive(model) == dict(zip(NAMES, [64, 96, 24], strict=True))


@pytest.mark.parametrize("value", [0.0, -0.25])
def test_equal_magnitudes_lose_their_last_positions(value):
    model = Task()
    for layer in model.net[::2]:
        nn.init.constant_(layer.weight, value)
    fit(model, [Pruning(0.29)], max_steps=1)
    for mask, gone in zip(masks(model).values(), [37, 55, 13], strict=True):
        assert mask.flatten().tolist() == [True] * (mask.numel() - gone) + [False] * gone


def test_gradual_pruning_follows_the_cubic_and_ends_on_its_target():
    pruning, trace = Pruning(0.9, at=1, until="75%", every=3, allocation="global"), Trace()
    fit(Task(), [pruning, trace])
    assert steps(pruning) == [4, 7, 9]
    for step in steps(pruning):
        expected = math.floor(368 * Fraction(9, 10) * (1 - (1 - Fraction(step - 1, 8)) ** 3))
        assert sum(int((~mask).sum()) for mask in trace.masks[step].values()) == expected


def test_gradual_pruning_starts_from_the_sparsity_that_it_finds():
    trace = Trace()
    fit(Task(), [Pruning(0.5), Pruning(0.75, at=2, until=10, every=4), trace])
    assert int((~trace.masks[6][NAMES[0]]).sum()) == 128 * (0.75 - 0.25 / 8)


def test_each_iteration_removes_a_share_of_what_is_left():
    model, pruning = Task(), Pruning(fraction=0.4, at="1ep", every="1ep")
    fit(model, [pruning], max_epochs=3)
    assert steps(pruning) == [6, 12]
    assert inactive(model)[NAMES[0]] == 51 + 30


def test_erk_meets_the_total_and_leaves_small_layers_denser():
    model = Task()
    fit(model, [Pruning(0.9, allocation="erk")], max_steps=1)
    # 37 weights, shared as 8 + 16 : 16 + 12 : 12 + 4.
    assert [int(mask.sum()) for mask in masks(model).values()] == [13, 15, 9]


def test_gradual_two_of_four_ends_in_the_pattern():
    model, pruning = Task(), Pruning(pattern="2:4", until=8, every=4)
    fit(model, [pruning])
    assert [event["sparsity"] for event in pruning.history] == [0.4375, 0.5]
    assert all((mask.reshape(-1, 4).sum(1) == 2).all() for mask in masks(model).values())


def test_channels_equal_torchs_structured_pruning():
    model, reference = Task(), mlp()
    fit(model, [Pruning(0.25, pattern="channel", exclude="net.4")])
    expected = [prune.ln_structured(layer, "weight", 0.25, n=1, dim=0).weight_mask.bool() for layer in reference[:3:2]]
    assert_equal(list(masks(model).values()), expected)


@pytest.mark.parametrize("separate", [False, True])
def test_snip_ranks_weight_times_gradient_before_the_first_update(separate):
    model, batches = Task(), list(loader())[: 3 if separate else 1]
    gradients, start = batch_gradients(model, batches), copy.deepcopy(model.state_dict())
    options = {"batches": loader(), "loss": Task.loss, "window": 3} if separate else {}
    pruning = Pruning(0.5, score="snip", **options)
    fit(model, [pruning])
    assert steps(pruning) == [0]
    for name, mask in masks(model).items():
        scores = (start[name] * sum(gradient[name] for gradient in gradients)).abs()
        assert torch.equal(mask, best(scores, torch.ones_like(mask), mask.numel() // 2))


def test_the_users_score_is_signed_and_cannot_damage_the_weight():
    model, trace = Task(), Trace()
    start = model.net[0].weight.detach().clone()
    fit(model, [Pruning(0.5, score=lambda name, weight: weight.neg_()), trace], max_steps=1)
    assert_equal(trace.weights[0][NAMES[0]], start.where(start <= start.median(), 0))


def test_random_masks_follow_the_seed_and_leave_the_global_generator_alone():
    def run(callbacks, run_seed=0):
        model = Task()
        torch.manual_seed(run_seed)
        fit(model, callbacks, max_steps=1)
        return masks(model).get(NAMES[0]), torch.get_rng_state()

    mask, state = run([Pruning(0.5, score="random")])
    assert torch.equal(state, run([])[1])
    assert torch.equal(mask, run([Pruning(0.5, score="random", seed=0)], run_seed=5)[0])
    assert not torch.equal(mask, run([Pruning(0.5, score="random")], run_seed=5)[0])


def test_rewinding_returns_survivors_and_statistics_and_keeps_the_mask():
    model, trace = Task(mlp().insert(1, nn.BatchNorm1d(16))), Trace()
    trainer = fit(model, [Pruning(fraction=0.5, at=5, every=4, rewind=2), trace])
    for step, left in [(5, 64), (9, 32)]:
        assert int(trace.masks[step][NAMES[0]].sum()) == left
        assert_equal(
            trace.weights[step],
            {name: earlier * trace.masks[step].get(name, 1) for name, earlier in trace.weights[2].items()},
        )
    assert [boundary["step"] for boundary in phases(trainer).boundaries] == [5, 9]


def test_rewinding_ranks_the_trained_weights():
    rewound, plain = Task(), Task()
    fit(rewound, [Pruning(0.5, at=8, rewind=0)])
    fit(plain, [Pruning(0.5, at=8)])
    assert_equal(masks(rewound), masks(plain))


def test_a_tensor_of_over_two_to_the_24_elements_gets_its_exact_count():
    class Huge(Task):
        def loss(self, batch):
            return self.net.bias.sum()

    model = Huge(nn.Linear(4099, 4099))
    before = model.net.weight.detach().abs()
    fit(model, [Pruning(0.9, allocation="global")], max_steps=1)
    (mask,) = masks(model).values()
    assert mask.numel() > 2**24
    assert int(mask.count_nonzero()) == int(model.net.weight.count_nonzero()) == 4099**2 - 4099**2 * 9 // 10
    assert before.where(mask, 1).min() >= before.where(~mask, 0).max()
