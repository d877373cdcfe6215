"""Checkpoints that each format's release wrote with `fit(kind, save_to=...)`. They are never written again."""

import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import QUIET, small_module
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_interventions import InterventionStrategy
from lightning_interventions.errors import InterventionError

STORED = Path(__file__).parents[2] / "stored"
LOADERS = {"plain": DataLoader, "stateful": StatefulDataLoader}


def fit(kind, folder=None, save_to=None, width=1):
    def save(trainer, *_):
        if save_to and trainer.global_step == 7:
            trainer.save_checkpoint(save_to)

    pl.seed_everything(0, verbose=False)
    model = small_module(width=width)
    data = TensorDataset((torch.arange(240.0).view(40, 6) % 7) / 4, torch.arange(40) % 3)
    options = QUIET | {"max_epochs": 3, "limit_val_batches": 0, "enable_checkpointing": False}
    saver = pl.callbacks.LambdaCallback(on_train_batch_end=save)
    trainer = pl.Trainer(strategy=InterventionStrategy(folder=folder), callbacks=saver, **options)
    trainer.fit(model, LOADERS[kind](data, 8, shuffle=True))
    return model.state_dict(), trainer.ckpt_path


@pytest.mark.filterwarnings("error:This resume cannot be exact")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_folder_resumes_its_own_experiments_stored_checkpoint(tmp_path, version, kind):
    shutil.copy(STORED / version / "strategy" / f"{kind}.ckpt", tmp_path / "last.ckpt")
    with pytest.raises(InterventionError, match="`width` was 1, and is now 2"):
        fit(kind, tmp_path, width=2)
    weights, resumed_from = fit(kind, tmp_path)
    assert resumed_from == tmp_path / "last.ckpt"
    torch.testing.assert_close(weights, fit(kind)[0])  # processors round differently
