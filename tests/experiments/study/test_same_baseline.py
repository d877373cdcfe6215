"""A folder never answers for another learning rate, loss or model with its earlier results."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from study_support import SHORT, own_loaders, own_model, quickly
from torch.nn import functional

from lightning_interventions import run_study
from lightning_interventions.errors import InterventionError

KEYS = SHORT | {"epochs": 2, "noise": None, "modulation": None}
USUAL = {"lr": 0.1, "betas": (0.9, 0.99), "optimizer": torch.optim.Adam, "decay": 0.5, "smoothing": 0.0, "class": 0}


def study(folder, module, **keys):
    return quickly(run_study, module, *own_loaders(), out=folder, **KEYS | keys)


def scripted_study(folder, **changes):
    """The settings lie outside the module, as a script's parsed arguments do."""
    args = SimpleNamespace(**USUAL | changes)

    class Scripted(own_model()):
        def training_step(self, batch, batch_idx):
            return functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=args.smoothing)

        def configure_optimizers(self):
            optimizer = args.optimizer(self.parameters(), lr=args.lr, betas=args.betas)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: args.decay**epoch)]

    return study(folder, Scripted, loss=lambda model, batch: model(batch[0])[:, vars(args)["class"]].sum())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    first = scripted_study(folder := tmp_path_factory.mktemp("study"))
    assert scripted_study(folder) == first
    return folder


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"lr": 0.1000001}, r"lr was 0\.1 and is 0\.1000001"),
        ({"betas": (0.9, 0.98)}, r"betas\[1\] was 0\.99"),
        ({"optimizer": torch.optim.Adamax}, "Adamax"),
        ({"decay": 0.6}, "scheduler 0's learning rates"),
        ({"smoothing": 0.01}, "the first gradient"),
        ({"class": 1}, "`loss`"),
    ],
)
def test_a_setting_from_outside_the_module_is_noticed(folder, change, reason):
    with pytest.raises(InterventionError, match=reason):
        scripted_study(folder, **change)


def test_attributes_and_code_that_act_only_in_a_later_epoch_are_noticed(tmp_path):
    def build(doubled_from=1, **methods):
        def training_step(self, batch, batch_idx):
            return functional.cross_entropy(self(batch[0]), batch[1]) * (1 + (self.current_epoch >= self.doubled_from))

        torch.manual_seed(0)
        model = type("Edited", (own_model(),), {"training_step": training_step} | methods)()
        model.doubled_from = doubled_from
        return model

    def tripled(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1]) * (1 + 2 * (self.current_epoch >= self.doubled_from))

    def slowed(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 10

    assert study(tmp_path, build()) == study(tmp_path, build())
    for change in ({"doubled_from": 2}, {"training_step": tripled}):
        with pytest.raises(InterventionError, match="the model or data differs"):
            study(tmp_path, build(**change))
    with pytest.raises(InterventionError, match="source code has changed"):
        study(tmp_path, build(on_train_epoch_end=slowed))


def test_a_module_with_an_unseeded_generator_still_finds_its_results(tmp_path):
    class Jittered(own_model()):
        def training_step(self, batch, batch_idx):
            return functional.cross_entropy(self(batch[0] * np.random.default_rng().uniform(0.5, 1)), batch[1])

    assert study(tmp_path, Jittered) == study(tmp_path, Jittered)
