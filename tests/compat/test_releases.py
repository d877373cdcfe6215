import lightning.pytorch
import pytest
import pytorch_lightning

from lightning_interventions import InterventionStrategy
from lightning_interventions.errors import UnsupportedVersionError


def test_the_strategy_says_when_it_is_created_that_it_cannot_serve_lightning_2_5(monkeypatch):
    for package in (pytorch_lightning, lightning.pytorch):
        monkeypatch.setattr(package, "__version__", "2.5.6")
    with pytest.raises(UnsupportedVersionError, match=r"cannot serve pytorch-lightning 2\.5\.6"):
        InterventionStrategy()


def test_it_says_so_in_the_trainer_if_only_that_package_is_old(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "2.6.6")
    monkeypatch.setattr(lightning.pytorch, "__version__", "2.5.6")
    strategy = InterventionStrategy()
    with pytest.raises(UnsupportedVersionError, match=r"pip install --upgrade lightning`"):
        lightning.pytorch.Trainer(strategy=strategy, accelerator="cpu", logger=False)
