import copy
import errno
import os
import pickle
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import QUIET, loader, module
from pytorch_lightning.tuner import Tuner

from lightning_interventions import InterventionStrategy
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import lock_folder
from lightning_interventions.strategy.resume.checkpoint_io import AtomicCheckpointIO


def fit(epochs, folder=None, **options):
    pl.seed_everything(0, verbose=False)
    model = module("pytorch_lightning")
    options = QUIET | {"enable_checkpointing": False, "limit_val_batches": 0} | options
    trainer = pl.Trainer(strategy=InterventionStrategy(folder=folder), max_epochs=epochs, **options)
    trainer.fit(model, loader())
    return model.state_dict()


def test_a_folder_resumes_by_itself(tmp_path):
    fit(1, tmp_path / "parts")
    steps = []
    count = pl.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    torch.testing.assert_close(fit(2, tmp_path / "parts", callbacks=count), fit(2, tmp_path / "whole"), rtol=0, atol=0)
    assert steps == [5, 6, 7, 8, 9]


def test_last_is_written_every_epoch_and_never_over_another_runs(tmp_path):
    for epochs in (2, 1):
        fit(epochs, enable_checkpointing=True, default_root_dir=tmp_path)
    steps = {path.name: torch.load(path, weights_only=True)["global_step"] for path in tmp_path.rglob("last*.ckpt")}
    assert steps == {"last.ckpt": 10, "last-v1.ckpt": 5}


def test_a_folder_in_use_is_refused(tmp_path):
    lock = lock_folder(tmp_path)
    with pytest.raises(InterventionError, match="Another process"):
        fit(1, tmp_path)
    lock.release()


def test_a_bad_folder_is_found_before_training(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(InterventionError, match="Cannot write in"):
        fit(1, tmp_path / "file" / "run")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(InterventionError, match="MB free"):
        fit(1, tmp_path / "run")


def test_a_write_that_runs_out_of_room_keeps_the_earlier_file(tmp_path):
    io, path = AtomicCheckpointIO(), tmp_path / "last.ckpt"
    io.save_checkpoint({"weights": torch.ones(3)}, path)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(InterventionError, match=f"last.ckpt: {os.strerror(errno.EFBIG)}"):
            io.save_checkpoint({"weights": torch.zeros(2**21)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert io.load_checkpoint(path)["weights"].tolist() == [1, 1, 1]
    assert [file.name for file in tmp_path.iterdir()] == ["last.ckpt"]


def test_the_file_is_synced_before_it_takes_its_name(tmp_path, monkeypatch):
    existed = []
    monkeypatch.setattr(os, "fsync", lambda _: existed.append((tmp_path / "last.ckpt").exists()))
    AtomicCheckpointIO().save_checkpoint({}, tmp_path / "last.ckpt")
    assert existed == [False, True]  # the file, then its folder


@pytest.mark.parametrize("damage", ["cut", "empty", "one bit"])
def test_a_damaged_checkpoint_is_named_and_kept(tmp_path, damage):
    fit(1, tmp_path)
    path = tmp_path / "last.ckpt"
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    content = content[: {"cut": 2000, "empty": 0, "one bit": None}[damage]]
    path.write_bytes(content)
    with pytest.raises(InterventionError, match=r"last\.ckpt is damaged"):
        fit(2, tmp_path)
    assert path.read_bytes() == content


def test_a_newer_format_is_refused(tmp_path):
    fit(1, tmp_path)
    checkpoint = torch.load(tmp_path / "last.ckpt")
    checkpoint["intervention_strategy"]["format_version"] += 1
    torch.save(checkpoint, tmp_path / "last.ckpt")
    with pytest.raises(InterventionError, match="upgrade"):
        fit(2, tmp_path)


def test_kernels_are_deterministic_during_the_fit_alone():
    during = []
    look = pl.callbacks.LambdaCallback(
        on_train_start=lambda *_: during.append(torch.are_deterministic_algorithms_enabled())
    )
    fit(1, callbacks=look)
    assert (during, torch.are_deterministic_algorithms_enabled()) == ([True], False)


@pytest.mark.parametrize("through_tuner", [True, False])
def test_a_search_for_the_rate_is_no_part_of_the_run(tmp_path, through_tuner):
    def search_and_fit(strategy):
        pl.seed_everything(0, verbose=False)
        model, search = module("pytorch_lightning"), {"num_training_steps": 12, "update_attr": False}
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
        finders = [] if through_tuner else [pl.callbacks.LearningRateFinder(**search)]
        options = {"default_root_dir": tmp_path, "callbacks": finders, "limit_val_batches": 0, "max_epochs": 2}
        trainer = pl.Trainer(strategy=strategy, enable_checkpointing=False, **options, **QUIET)
        if through_tuner:
            Tuner(trainer).lr_find(model, loader(), num_training=12, update_attr=False)
            assert not (tmp_path / "run" / "last.ckpt").exists()
        trainer.fit(model, loader())
        return model.state_dict()

    plain = search_and_fit("auto")
    torch.testing.assert_close(search_and_fit(InterventionStrategy(folder=tmp_path / "run")), plain, rtol=0, atol=0)


def test_a_run_that_early_stopping_ended_stays_ended(tmp_path):
    def stopping():
        return pl.callbacks.EarlyStopping("loss", min_delta=100, patience=1)

    first = fit(9, tmp_path, callbacks=stopping())
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 10
    torch.testing.assert_close(fit(9, tmp_path, callbacks=stopping()), first, rtol=0, atol=0)


def test_a_strategy_can_be_copied_before_and_after_it_joins_a_trainer():
    strategy = pickle.loads(pickle.dumps(copy.deepcopy(InterventionStrategy(reset="never"))))
    pl.Trainer(strategy=strategy, **QUIET)
    assert pickle.loads(pickle.dumps(strategy)).options.reset == "never"
