import numpy as np
import pytest
import torch
from scipy import stats
from study_support import of_family, stored_model, tiny_study
from torch.nn import functional

from lightning_interventions import masks, modulate, set_masks
from lightning_interventions.data.gaussians import draw_gaussians
from lightning_interventions.experiments.study.packed.learner import QuantileNoise
from lightning_interventions.experiments.study.packed.network import PackedNetwork
from lightning_interventions.models.mlp import MLP


def masked_mlp(widths, densities):
    model, generator = MLP(widths=widths), torch.Generator().manual_seed(0)
    weights = {name: each for name, each in model.named_parameters() if each.ndim == 2}
    for weight in weights.values():
        weight.data *= 3
    pairs = zip(weights.items(), densities, strict=True)
    set_masks(model, {name: torch.rand(each.shape, generator=generator) < density for (name, each), density in pairs})
    return model


@pytest.mark.parametrize(
    ("widths", "densities", "damping", "activation", "examples"),
    [
        ([512, 512, 256], [0.05] * 4, 1.0, "relu", 128),
        ([512, 512, 256], [0.5] * 4, 0.7, "tanh", 96),
        ([33, 7], [1, 0.2, 0.6], 0.5, "relu", 5),
        ([9], [0.2, 0.2], 0.9, "tanh", 1),
        ([9, 8, 7], [1, 0, 1, 1], 1.0, "relu", 4),
        ([9, 8], [1, 1, 0], 1.0, "relu", 4),
    ],
)
def test_one_fast_step_matches_a_dense_one_given_the_same_noise(widths, densities, damping, activation, examples):
    fast, dense = masked_mlp(widths, densities), masked_mlp(widths, densities).double()
    points, labels = draw_gaussians(examples, 0, "train")
    noise = [0.5 * torch.randn(examples, width) for width in widths]

    values = points.double()
    for layer, draw in zip(dense.layers[:-1:2], noise, strict=True):
        values = damping * (getattr(torch, activation)(layer(values)) + draw)
    functional.cross_entropy(dense.layers[-1](values), labels).backward()
    for name, parameter in dense.named_parameters():
        parameter.data -= parameter.grad * masks(dense).get(name, 1)

    modulate(fast, damping, activation)
    packed = PackedNetwork(fast)
    live_noise = [draw.T[units].contiguous() for draw, units in zip(noise, packed.hidden_units, strict=True)]
    packed.differentiate(points.T.contiguous(), functional.one_hot(labels, 4).T.float(), live_noise)
    packed.values -= packed.gradient
    packed.unpack()
    assert packed.gradient.abs().max() > 0.01
    for own, wanted in zip(fast.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(own, wanted.float(), rtol=1e-5, atol=2e-6)


def test_whole_studies_agree_on_both_paths_and_say_which_ran(tmp_path):
    keys = (
        "regrowth=null",
        "noise.epochs=30",
        "noise.start=1",
        "signed_regrowth.fraction=0.9",
        "signed_regrowth.epochs=1",
    )
    found = {path: tiny_study(tmp_path / path, f"execution={path}", *keys) for path in ("tuned", "eager")}
    for family in ("pruned", "modulation"):
        models = [stored_model(tmp_path / path, of_family(results, family)) for path, results in found.items()]
        torch.testing.assert_close(*(list(model.parameters()) for model in models), rtol=0, atol=1e-4)
    # The paths draw different noise, so there they agree only in distribution.
    moved = [of_family(results, "noise")["budget"]["weight_displacement"] for results in found.values()]
    assert moved[0] == pytest.approx(moved[1], rel=0.1)
    ran = [[each["budget"]["cost"]["execution"] for each in results["candidates"][1:]] for results in found.values()]
    assert ran == [["sparse", "sparse", "dense"], ["dense"] * 3]


def test_the_fast_path_adds_noise_of_the_scheduled_size_and_only_when_asked(tmp_path, monkeypatch):
    sizes, differentiate = [], PackedNetwork.differentiate

    def recording(self, inputs, targets, noise):
        sizes.append(0 if noise is None else torch.cat(noise).std().item())
        differentiate(self, inputs, targets, noise)

    monkeypatch.setattr(PackedNetwork, "differentiate", recording)
    tiny_study(tmp_path, "regrowth=null", "modulation=null")
    assert sizes == pytest.approx([0] * 20 + [0.5] * 5 + [0.25] * 5 + [0] * 5, abs=0.02)
    assert len(set(sizes)) == 11


def test_quantile_noise_is_normal_and_independent():
    source = QuantileNoise(0.5, seed=0)
    first, second = (source.draw(999, 301).numpy().ravel() for _ in range(2))
    assert stats.kstest(first, "norm", args=(0, 0.5)).pvalue > 0.01
    assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.01 for pair in ((first, second), (first[1:], first[:-1])))
