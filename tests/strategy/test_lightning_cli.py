import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import yaml
from fake_gpus import FakeHost
from foreign_project import NAMESPACES, QUIET

from lightning_interventions import DevicePolicy


@pytest.fixture(params=NAMESPACES)
def parse(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["main.py"])
    model = import_module(f"{request.param}.demos.boring_classes").BoringModel

    def parse(arguments, *command, **trainer):
        strategy = {"class_path": "lightning_interventions.InterventionStrategy", "init_args": arguments}
        Path("config.yaml").write_text(yaml.safe_dump({"trainer": QUIET | {"strategy": strategy} | trainer}))
        cli = import_module(f"{request.param}.cli").LightningCLI
        options = {"run": bool(command), "seed_everything_default": 0, "save_config_kwargs": {"overwrite": True}}
        return cli(model, args=[*(command or ["--config", "config.yaml"])], **options).trainer

    return parse


def test_the_config_that_a_fit_saves_resumes_it(parse):
    arguments = {"folder": "run", "reset": "never", "checkpoint_interval": 30}
    parse(arguments, "fit", "--config", "config.yaml", max_steps=2, limit_val_batches=0, default_root_dir="logs")
    trainer = parse({}, "fit", "--config", "logs/config.yaml", "--trainer.max_steps", "3")
    assert (trainer.ckpt_path, trainer.global_step) == (Path("run/last.ckpt").absolute(), 3)
    assert (trainer.strategy.options.reset, trainer.strategy.options.checkpoint_interval) == ("never", 30)


def test_ddps_options(parse):
    arguments = {"find_unused_parameters": True, "process_group_backend": "gloo", "start_method": "spawn"}
    strategy = parse(arguments, devices=2, sync_batchnorm=True).strategy
    assert (strategy._ddp_kwargs, strategy.process_group_backend) == ({"find_unused_parameters": True}, "gloo")
    assert "MultiProcessing" in type(strategy.launcher).__name__
    assert strategy._layer_sync is not None


def test_a_policy(parse, monkeypatch, tmp_path):
    host = FakeHost(monkeypatch, tmp_path, host="gpu3")
    policy = {"devices": [1, 2], "model": "1080 Ti", "memory_gib": 4}
    assert parse({"policy": policy}, accelerator="gpu").strategy.hardware.policy == DevicePolicy(**policy)
    assert host.cuda_sees == [1]


def test_the_strategy_may_be_imported_before_lightning_and_leaves_its_logging_alone():
    program = """
from lightning_interventions import InterventionStrategy
from lightning.pytorch.strategies import Strategy
assert issubclass(InterventionStrategy, Strategy)
import logging, pytorch_lightning
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
pytorch_lightning.Trainer(logger=False)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "GPU available" not in done.stderr
