"""Small real runs, for tests."""

import subprocess
import sys
from pathlib import Path

import hydra
from omegaconf import OmegaConf

from lightning_interventions.experiments.train.run import train

ROOT = Path(__file__).parent.parent
RULES = ["bp", "dfa", "kp", "dynamic", "fa", "sign"]
# 5 batches an epoch, the last one short; the rate drops after epochs 2 and 3.
TINY = ["experiment=quickstart", "depth=8", "epochs=4", "batch_size=16", "data.train_size=72", "data.test_size=40"]
TINY += ["data.augment=true", "diagnostics.alignment_images=32", "progress_bar=false", "hardware=cpu"]


def compose(*overrides):
    with hydra.initialize_config_module("lightning_interventions.conf", version_base="1.3"):
        return OmegaConf.to_container(hydra.compose("train", list(overrides)), resolve=True)


def tiny_run(folder, *overrides, observers=()):
    return train(compose(*TINY, *overrides) | {"out": str(folder)}, observers)[0]


def command(*arguments, cwd, **options):
    arguments = [sys.executable, str(ROOT / "train.py"), *arguments]
    return subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, timeout=300, **options)
