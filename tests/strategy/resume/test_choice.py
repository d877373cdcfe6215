"""Which checkpoint a run starts from, and whose."""

import time
from argparse import Namespace
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import NAMESPACES, QUIET, loader, small_module
from omegaconf import OmegaConf
from pytorch_lightning.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from resume_support import MUST_BE_EXACT, Crash, assert_same
from torch.utils.data import DataLoader, IterableDataset

from lightning_interventions import InterventionStrategy
from lightning_interventions.callbacks import Pruning
from lightning_interventions.errors import InterventionError

pytestmark = MUST_BE_EXACT


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Data(pl.LightningDataModule):
    def __init__(self, size=16):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader(self.hparams.size)


def fit(epochs=1, *callbacks, model=None, data=None, start=None, strategy=None, lightning=pl, **options):
    """Returns the step at which training began, or None if there was none left to do."""
    began = []
    note = lightning.callbacks.LambdaCallback(on_train_start=lambda trainer, _: began.append(trainer.global_step))
    strategy = InterventionStrategy(folder="run") if strategy is None else strategy
    options = QUIET | {"limit_val_batches": 0, "enable_checkpointing": False} | options
    trainer = lightning.Trainer(strategy=strategy, max_epochs=epochs, callbacks=[note, *callbacks], **options)
    data = loader(16) if data is None else data
    trainer.fit(model or small_module(lightning.__name__), data, ckpt_path=start, weights_only=False)
    return next(iter(began), None)


def error_of(*args, **kwargs):
    before = {path: path.read_bytes() for path in Path().rglob("*.ckpt")}
    with pytest.raises(InterventionError) as error:
        fit(*args, **kwargs)
    assert {path: path.read_bytes() for path in Path().rglob("*.ckpt")} == before
    return str(error.value)


@dataclass
class Head:
    width: int


class Smoothing:
    def __init__(self, amount):
        self.amount = amount


HYPERPARAMETERS = {
    "a number": (lambda x: x / 10, "`setting` was 0.1, and is now 0.2"),
    "a text": (lambda x: f"v{x}", "`setting` differs"),
    "a nested value": (lambda x: Namespace(head={"width": x}), "`setting.head.width` was 1, and is now 2"),
    "a Hydra config": (lambda x: OmegaConf.create({"a": x, "b": "???", "c": "${no:such}"}), "`setting.a` was 1"),
    "a set in a list": (lambda x: [{"a", "b", x}], "`setting` differs"),
    "a tensor": (lambda x: torch.ones(2000).index_fill(0, torch.tensor(1000), x), "`setting` differs"),
    "a dataclass": (Head, "`setting` differs"),
    "an object": (Smoothing, "`setting` differs"),
    "a partial": (lambda x: partial(torch.optim.SGD, lr=x), "`setting` differs"),
    "a module": (lambda x: torch.nn.Linear(x, 1), "`setting` differs"),
}


@pytest.mark.parametrize("kind", HYPERPARAMETERS)
def test_a_folder_resumes_equal_hyperparameters_and_names_another(kind):
    make, named = HYPERPARAMETERS[kind]
    fit(model=small_module(setting=make(1), missing=float("nan")))
    other = small_module(setting=make(2), missing=float("nan"))
    weights = {name: weight.clone() for name, weight in other.state_dict().items()}
    assert named in error_of(2, model=other)
    assert_same(other.state_dict(), weights)
    assert fit(2, model=small_module(setting=make(1), missing=float("nan"))) == 2


def test_the_datamodules_and_the_optimizers_hyperparameters_count():
    fit(data=Data(16))
    assert "`datamodule.size` was 16, and is now 24" in error_of(2, data=Data(24))
    (model := small_module()).lr = 0.5
    assert "param_groups[0].lr` was 0.1, and is now 0.5" in error_of(2, model=model, data=Data(16))


class Average(pl.Callback):
    def __init__(self, decay):
        self.decay = decay

    def state_dict(self):
        return {"updates": 0}


@pytest.mark.parametrize(
    ("before", "now", "named"),
    [
        (lambda: [Pruning(0.5, at=0)], list, "it had the callback Pruning(sparsity=0.5, at=0"),
        (list, lambda: [Pruning(0.5, at=0)], "it lacked the callback Pruning(sparsity=0.5, at=0"),
        (lambda: [Average(0.9)], lambda: [Average(0.99)], "Average(decay=0.9); it lacked the callback Average(decay"),
        (list, lambda: [GradientAccumulationScheduler({0: 2})], "GradientAccumulationScheduler(scheduling={0: 2})"),
    ],
)
def test_other_callbacks_are_named(before, now, named):
    fit(1, *before())
    assert named in error_of(2, *now())
    assert fit(2, *before()) == 2


def test_callbacks_that_the_module_configures_count():
    def pruned(sparsity):
        (model := small_module()).configure_callbacks = lambda: Pruning(sparsity, at=0)
        return model

    fit(model=pruned(0.5))
    assert "Pruning(sparsity=0.25" in error_of(2, model=pruned(0.25))


def test_a_longer_run_with_other_observers_resumes():
    fit(1, model=small_module(max_epochs=1, trainer={"max_steps": 2}))
    observers = [pl.callbacks.EarlyStopping("none", strict=False), pl.callbacks.Timer(), ModelCheckpoint("best")]
    options = {"logger": CSVLogger("logs"), "enable_progress_bar": True, "enable_checkpointing": True}
    assert fit(2, *observers, model=small_module(max_epochs=2, trainer={"max_steps": 4}), **options) == 2


def test_no_credential_is_added_to_a_checkpoint_or_a_message():
    def model(version):
        secrets = {"api_key": f"hunter{version}", "hub": f"hunter{version}", "url": f"s3://me:hunter{version}@x/y"}
        return small_module(**secrets, db={"password": 9876543})

    fit(model=model(1))
    added = str(torch.load("run/last.ckpt")["intervention_strategy"]["experiment"])
    message = error_of(2, model=model(2))
    assert "hunter" not in added + message and "9876543" not in added + message
    assert "`hub` differs" in message and "api_key" not in message


def test_naming_the_checkpoint_goes_on_with_a_change_and_naming_another_spares_it():
    fit(model=small_module(width=1))
    fit(model=small_module(width=2), strategy=InterventionStrategy(folder="other"))
    assert "`width` was 1" in error_of(2, model=small_module(width=2), start="other/last.ckpt")
    assert "`width` was 1" in error_of(2, model=small_module(width=2), start="last")
    assert fit(2, model=small_module(width=2), start="run/last.ckpt") == 2


@pytest.mark.parametrize("start", [None, "last", "run/last.ckpt"])
def test_a_last_checkpoint_that_the_strategy_did_not_write_is_left(start):
    fit(1, ModelCheckpoint("run", save_last=True), strategy="auto", enable_checkpointing=True)
    assert "did not write" in error_of(2, start=start)


def default_fit(epochs, *callbacks, **options):
    options = {"start": "last", "logger": True, "enable_checkpointing": True, "log_every_n_steps": 1} | options
    return fit(epochs, *callbacks, strategy=InterventionStrategy(), **options)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_last_is_the_newest_of_this_experiment_in_any_version(namespace):
    def run(epochs, width, **options):
        model, lightning = small_module(namespace, width=width), import_module(namespace)
        return default_fit(epochs, model=model, lightning=lightning, **options)

    with pytest.warns(UserWarning, match="no last checkpoint"):
        assert run(1, width=1) == 0
    assert run(2, width=1) == 2
    assert run(1, width=2, start=None) == 0
    assert run(3, width=1) == 4
    with pytest.raises(InterventionError, match=r"version_3.*`width` was 1, and is now 3"):
        run(3, width=3)


def test_a_version_that_the_user_chose_is_a_run_of_its_own():
    default_fit(1, logger=CSVLogger("logs", version=0), start=None)
    with pytest.warns(UserWarning, match="no last checkpoint"):
        assert default_fit(2, logger=CSVLogger("logs", version=1)) == 0
    assert default_fit(3, logger=CSVLogger("logs", version=0)) == 2


@pytest.mark.parametrize("folder", [None, "run"])
def test_an_evaluation_finds_last_too(folder):
    trained, fresh = small_module(), small_module()
    options = {"logger": CSVLogger("logs"), "enable_checkpointing": True}
    fit(1, Average(0.9), model=trained, strategy=InterventionStrategy(folder=folder), **options)
    fresh.validation_step = lambda *_: None
    trainer = pl.Trainer(strategy=InterventionStrategy(folder=folder), **QUIET | {"logger": CSVLogger("logs")})
    trainer.validate(fresh, loader(8, shuffle=False), ckpt_path="last", verbose=False)
    assert_same(fresh.state_dict(), trained.state_dict())


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.randn(8, 6), torch.arange(8) % 3) for _ in count())


@pytest.mark.parametrize("keeper", ["folder", "default", "save_last"])
def test_an_endless_stream_has_a_last_checkpoint(monkeypatch, keeper):
    """Each step takes four minutes, so every third is saved."""
    minutes = [0]
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * minutes[0])

    def run(crash_at, start):
        def step(trainer, *_):
            minutes[0] += 4
            if trainer.global_step == crash_at:
                raise Crash

        pl.seed_everything(0, verbose=False)
        model, strategy = small_module(), InterventionStrategy(folder="run" if keeper == "folder" else None)
        callbacks = [
            LambdaCallback(on_train_batch_end=step),
            *[ModelCheckpoint(save_last=True)] * (keeper == "save_last"),
        ]
        options = {"strategy": strategy, "start": start, "max_steps": 10, "enable_checkpointing": True}
        return fit(-1, *callbacks, model=model, data=DataLoader(Endless(), None), **options), model.state_dict()

    with pytest.raises(Crash):
        run(8, None)
    began, weights = run(None, "last")
    assert began == 6
    (last,) = Path().rglob("last*.ckpt")
    assert torch.load(last)["global_step"] == 10
    last.unlink()
    assert_same(run(None, None)[1], weights)


def test_no_checkpoint_is_written_by_time_if_checkpoints_are_off():
    fit(strategy=InterventionStrategy(checkpoint_interval=0))
    assert not list(Path().rglob("*.ckpt"))
