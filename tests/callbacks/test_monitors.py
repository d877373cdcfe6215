"""ModelCheckpoint and EarlyStopping beside pruning. The scores are scripted, so that the right choice is known."""

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from callback_support import QUIET, Steps, Task, assert_same_model, loader

from lightning_interventions import restore
from lightning_interventions.callbacks import KeepMasks, Modulation, Pruning, Regrowth


class Scripted(Steps):
    """Its validation loss rises with every epoch, apart from a dip in the fifth."""

    def val_dataloader(self):
        return loader(1)

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.current_epoch - 2.5 * (self.current_epoch == 4))

    test_step = validation_step


def run(callbacks, namespace=pl, ckpt_path=None, **options):
    model = type("Model", (Scripted, namespace.LightningModule), {})()
    saves = any(isinstance(callback, namespace.callbacks.ModelCheckpoint) for callback in callbacks)
    options = QUIET | {"max_epochs": 6, "enable_checkpointing": saves} | options
    trainer = namespace.Trainer(callbacks=callbacks, **options)
    trainer.fit(model, loader(2), ckpt_path=ckpt_path)
    return trainer


def epoch_of(path):
    return torch.load(path, weights_only=True)["epoch"]


@pytest.mark.parametrize(
    ("interventions", "epoch"),
    [
        (lambda: [Pruning(0.5)], 0),
        (lambda: [Modulation(0.5, at="2ep")], 4),
        (lambda: [Pruning(0.5, at="2ep")], 4),
        (lambda: [Pruning(0.5, at="100%")], 5),
        (lambda: [Pruning(0.5, until=3, every=1)], 1),
        (lambda: [Pruning(fraction=0.2, at="1ep", every="2ep")], 5),
        (lambda: [Pruning(fraction=0.2, at=1, every=1, until=3)], 1),
        (lambda: [Pruning(0.9), Regrowth(0.5, at="3ep")], 4),
        (lambda: [Pruning(0.5), Regrowth.rigl(every=2)], 0),
    ],
)
def test_the_best_checkpoint_is_the_best_at_the_final_sparsity(interventions, epoch, tmp_path):
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    run([*interventions(), best])
    assert [epoch_of(file) for file in tmp_path.iterdir()] == [epoch_of(best.best_model_path)] == [epoch]


def test_the_other_lightning_package_waits_too(tmp_path):
    best = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_top_k=2)
    run([Pruning(0.5, at="3ep"), best], lightning.pytorch)
    assert sorted(map(epoch_of, tmp_path.iterdir())) == [3, 4]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_is_still_written_before_the_target(save_last, tmp_path):
    epochs = []
    note = pl.callbacks.LambdaCallback(
        on_train_epoch_start=lambda t, _: t.current_epoch and epochs.append(epoch_of(tmp_path / "last.ckpt"))
    )
    run([Pruning(0.5, at="4ep"), note, pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_last=save_last)])
    assert epochs == [0, 1, 2, 3, 4]


def test_a_dense_models_score_is_not_credited_to_a_pruned_one(tmp_path):
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss", every_n_train_steps=1)
    run([Pruning(0.5, at="3ep"), best])
    assert best.best_model_score == 1.5


def test_a_prune_that_joins_a_dense_run_starts_the_comparison_again(tmp_path):
    dense = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    run([dense], max_epochs=1)
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    run([Pruning(0.5, at="2ep"), best], ckpt_path=dense.best_model_path)
    assert (epoch_of(best.best_model_path), epoch_of(dense.best_model_path)) == (4, 0)


def test_keeping_the_latest_checkpoints_is_left_alone(tmp_path):
    latest = pl.callbacks.ModelCheckpoint(tmp_path, monitor="step", mode="max", save_top_k=3)
    run([Pruning(0.5, at="5ep"), latest])
    assert sorted(map(epoch_of, tmp_path.iterdir())) == [3, 4, 5]


@pytest.mark.parametrize(("options", "last_epoch"), [({"patience": 1}, 3), ({"stopping_threshold": 9}, 2)])
def test_early_stopping_starts_at_the_target(options, last_epoch):
    stopping = pl.callbacks.EarlyStopping("loss", **options)
    run([stopping, Pruning(0.5, until=5, every=1)])
    assert stopping.stopped_epoch == last_epoch


def test_validation_and_test_results_show_the_sparsity(tmp_path):
    trainer = run([Pruning(0.75)], max_epochs=1)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = type(trainer.lightning_module)()
    loaded.load_state_dict(restore(Task(), tmp_path / "last.ckpt").state_dict())
    results = [
        trainer.validate(trainer.lightning_module, verbose=False),
        pl.Trainer(callbacks=[KeepMasks()], **QUIET).test(loaded, loader(1), verbose=False),
        pl.Trainer(callbacks=[Pruning(0.75)], **QUIET).test(type(loaded)(), loader(1), verbose=False),
    ]
    assert [result["interventions/sparsity"] for (result,) in results] == [0.75, 0.75, 0]


def test_a_model_that_reached_the_target_after_the_last_validation_is_kept(tmp_path):
    best = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    with pytest.warns(UserWarning, match="No validation followed"):
        trainer = run([Pruning(0.5, at="5ep"), best], check_val_every_n_epoch=4)
    assert_same_model(restore(Task(), best.best_model_path), trainer.lightning_module)
