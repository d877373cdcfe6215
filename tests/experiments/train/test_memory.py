from types import SimpleNamespace

import psutil
import pytest
from image_support import write_scenes
from run_support import tiny_run, train_config

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.train.run import train


@pytest.fixture(autouse=True)
def _two_gibibytes(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2 * 2**30))


@pytest.mark.parametrize(
    "overrides",
    [
        ["data=digits", "depth=60002"],
        ["data=digits", f"depth={6 * 10**400 + 2}"],
        ["batch_size=20000"],
        ["data=folder", "data.root=images", "data.size=1024"],
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_any_image_is_read(tmp_path, monkeypatch, overrides):
    monkeypatch.chdir(tmp_path)
    for path in write_scenes(tmp_path / "images").glob("*/*.png"):
        path.write_text("not to be read")
    with pytest.raises(InterventionError, match=r"needs about .* GiB of memory, but 2\.0 GiB is free: lower"):
        train(train_config(*overrides))
    assert not (tmp_path / "runs").exists()


def test_a_batch_is_no_larger_than_the_data_set(tmp_path):
    assert tiny_run(tmp_path / "digits", "batch_size=1000000000", "epochs=1")["counters"]["examples"] == 72
    options = (f"data.root={write_scenes(tmp_path / 'images')}", "batch_size=1000000", "depth=8", "epochs=1")
    assert train(train_config("data=folder", *options, out=str(tmp_path / "folder")))["counters"]["examples"] == 8
