"""A verb whose jobs misbehave on request. The seed says how, and each start leaves a line in `starts`."""

import os
import signal
import sys
import time
from pathlib import Path

from lightning_interventions.cli.hydra_app import run_with_hydra
from lightning_interventions.errors import InterventionError

RAISES, REFUSES, IS_KILLED, IS_PREEMPTED, HANGS, TAKES_A_CARD = 1, 2, 3, 4, 5, 100


def fake_host():
    import pytest
    from fake_gpus import FakeHost

    if not hasattr(sys, "fake_host"):
        sys.fake_host = FakeHost(pytest.MonkeyPatch(), Path.cwd())


def take_a_card(config):
    """Holds its card until a job has been seen on the other one."""
    from lightning_interventions.experiments.common.hardware import HardwareConfig

    fake_host()
    (card,) = HardwareConfig.parse(config["hardware"]).claim().gpus
    in_use = Path(f"in-use-{card.index}")
    in_use.touch(exist_ok=False)
    Path(f"card-{card.index}-{config['seed']}").touch()
    while len({path.name[:6] for path in Path().glob("card-*")}) < 2:
        time.sleep(0.05)
    in_use.unlink()


def job(config):
    seed = config["seed"]
    with Path("starts").open("a") as starts:
        print(
            seed, os.getpid(), os.environ["OMP_NUM_THREADS"], os.environ.get("CUDA_VISIBLE_DEVICES") or "-", file=starts
        )
    if seed == RAISES:
        raise ZeroDivisionError("=on purpose")
    if seed == REFUSES:
        raise InterventionError("Not this one.")
    if seed == IS_KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if seed == IS_PREEMPTED and config["fresh"] == Path("preempted").exists():
        raise InterventionError("Only the first start is fresh.")
    if seed == IS_PREEMPTED and not Path("preempted").exists():
        Path("preempted").touch()
        signal.raise_signal(signal.SIGUSR2)
    while seed == HANGS:
        time.sleep(0.05)
    if seed >= TAKES_A_CARD:
        take_a_card(config)


if __name__ == "__main__":
    if os.environ.get("FAKE_HOST"):
        fake_host()
    run_with_hydra("train", ["-m", *sys.argv[1:]], lambda config: None, job)
