import copy
import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from lightning_interventions import masks, modulate, set_masks
from lightning_interventions.checkpoints.model_state import save_model
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence import Cost, budget, support_stability


def network(weight, bias=(0.0, 0.0), mask=None, activation=nn.ReLU):
    model = nn.Sequential(nn.Linear(len(weight[0]), len(weight), dtype=torch.float64), activation())
    model.load_state_dict({"0.weight": torch.tensor(weight, dtype=torch.float64), "0.bias": torch.tensor(bias)})
    if mask is not None:
        set_masks(model, {"0.weight": torch.tensor(mask, dtype=torch.bool)})
    return model


@pytest.fixture
def pair():
    before = network([[1, 0], [2, 4]], mask=[[1, 0], [1, 1]])
    after = network([[1, 3], [2.125, 0]], bias=(0.5, -1.5), mask=[[1, 1], [1, 0]])
    modulate(after, 0.75, "tanh", sites="1")
    return before, after


def test_each_entry_is_what_one_works_out_by_hand(pair):
    found = budget(*pair, noise=[0.5, 0.25, 0.0, 0.0], reference_noise=[0.25, 0.5, 0.5], cost=Cost(4, 512))
    length = math.sqrt(9 + 1 / 64 + 16)
    assert asdict(found) == {
        "weights": 4,
        "weight_displacement": 7.125 / 4,
        "l2_displacement": pytest.approx(length / 4),
        "rms_displacement": pytest.approx(length / 2),
        "turnover": 0.5,
        "bias_change": 1.0,
        "other_change": 0.0,
        "births": 1,
        "deaths": 1,
        "damping_change": 0.25,
        "activation_changed": True,
        "noise_change": 0.25,
        "cost": {"steps": 4, "examples": 512, "scoring_batches": 0, "execution": "dense"},
    }
    assert found.l2_displacement <= found.weight_displacement <= found.rms_displacement


def test_models_checkpoints_and_files_agree(pair, tmp_path):
    checkpoints = [{"state_dict": model.state_dict()} for model in pair]
    for model, checkpoint, name in zip(pair, checkpoints, ("à b.ckpt", "after.ckpt"), strict=True):
        save_model(model, checkpoint, in_force=False)
        torch.save(checkpoint, tmp_path / name)
    wanted = budget(*pair)
    assert budget(*checkpoints) == budget(tmp_path / "à b.ckpt", str(tmp_path / "after.ckpt")) == wanted
    assert budget(pair[0], checkpoints[1]) == wanted


def test_a_model_pruned_by_torch_has_the_budget_of_the_same_masks_here(pair):
    before, after = network([[1, 7], [2, 4]]), network([[1, 3], [2.125, 9]], bias=(0.5, -1.5))
    for model, ours in zip((before, after), pair, strict=True):
        prune.custom_from_mask(model[0], "weight", masks(ours)["0.weight"])
    modulate(after, 0.75, "tanh", sites="1")
    assert budget(before, after) == budget(before.state_dict(), pair[1]) == budget(*pair)


def test_the_activation_counts_by_what_it_computes():
    relu, tanh, renamed, replaced = (network([[1, 2], [3, 4]], activation=kind) for kind in (nn.ReLU, nn.Tanh) * 2)
    modulate(renamed, activation="relu", sites="1")
    modulate(replaced, activation="relu", sites="1")
    changes = [budget(relu, other).activation_changed for other in (tanh, renamed, replaced)]
    assert changes == [True, False, False]


def test_tied_weights_count_once_and_normalisation_counts_apart():
    before = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    before[2].weight = before[0].weight
    after = copy.deepcopy(before)
    after[1].running_mean += 3
    found = budget(before, after)
    assert (found.weights, found.weight_displacement, found.other_change) == (9, 0, 1)


def test_a_single_number_needs_declared_prices(pair):
    found = budget(*pair, cost=Cost(steps=10))
    assert found.total({"births": 2, "steps": 0.5}) == 7
    for prices in ({}, {"dose": 1}, {"births": -1}):
        with pytest.raises(InterventionError):
            found.total(prices)


def test_networks_that_cannot_be_compared_are_refused(pair):
    with pytest.raises(InterventionError, match=r"0\.weight is \(2, 2\), then \(2, 3\)"):
        budget(pair[0], network([[1, 2, 3], [4, 5, 6]]))
    with pytest.raises(InterventionError, match="not finite"):
        budget(pair[0], network([[1, math.nan], [4, 5]]))


def kept(model, fraction):
    active = np.flatnonzero(masks(model)["0.weight"])
    sizes = model[0].weight.detach().abs().flatten().numpy()
    return set(sorted(active, key=lambda index: sizes[index])[math.floor(fraction * len(active)) :])


def test_a_stable_support_never_changes_and_an_unstable_one_can():
    outcomes = set()
    for seed in range(200):
        random = np.random.default_rng(seed)
        weight, mask = random.normal(size=(2, 5)), (random.random((2, 5)) < 0.8).tolist()
        before, after = (
            network((weight + size * random.normal(size=(2, 5))).tolist(), mask=mask) for size in (0, 0.05)
        )
        outcomes.add((support_stability(before, after, 0.5)["0.weight"].stable, kept(before, 0.5) == kept(after, 0.5)))
    assert outcomes == {(True, True), (False, True), (False, False)}


def test_the_cutoff_gap_is_between_active_weights(pair):
    found = support_stability(*pair, 0.7)["0.weight"]
    assert (found.gap, found.shift, found.same_mask, found.stable) == (2, 4, False, False)
