"""Checks a controller config, and names its folder. Imports no torch."""

from pathlib import Path

from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import (
    POSITIVE,
    SEED,
    SWITCH,
    Check,
    Config,
    list_of,
    one_of,
    or_null,
    whole,
)
from lightning_interventions.experiments.common.hydra_values import shipped_defaults
from lightning_interventions.experiments.common.own_folder import result_folder
from lightning_interventions.experiments.train import config as settings
from lightning_interventions.machine_repair.learned.options import ARMS, MAX_CYCLES, MAX_TRACE_ACTIONS

TEST_SETS = ("unseen", "larger")
_RECIPE: dict[str, Check] = {
    "count": whole(1, 1_000_000),
    "states": whole(3, 32),
    "actions": whole(1, 8),
    "observers": whole(1, 8),
    "answers": whole(2, 32),
    "traces": whole(1, 2000),
    "longest": whole(1, MAX_TRACE_ACTIONS),
    "faults": whole(1, 64),
    "withheld": whole(0, 64),
}
CHECKS: dict[str, Check] = {
    "seed": checks.or_list(SEED),
    "arms": list_of(one_of(*ARMS)),
    "width": whole(2, 4096),
    "memory": whole(1, 4096),
    "cycles": whole(1, MAX_CYCLES),
    "epochs": whole(1),
    "batch_size": whole(1),
    "lr": POSITIVE,
    "clip_norm": or_null(POSITIVE),
    "threads": whole(1, 1024),
    **{f"{name}.{key}": check for name in ("train", *TEST_SETS) for key, check in _RECIPE.items()},
    "gates.deep_faults": whole(1, 100_000),
    "gates.audited": whole(64, 4096),
    "hardware.kind": settings.CHECKS["hardware.kind"],
    "hardware.devices": (lambda value: value == 1, "1"),
    **checks.FOLDERS,
    "fresh": checks.SWITCH,
    "progress_bar": SWITCH,
}
_OPERATIONAL = ("runs", "out", "fresh", "progress_bar", "hardware")


def check_controller(config: Config) -> None:
    checks.check_keys(config, CHECKS, unchecked=["hardware.policy"])
    settings.check_hardware(config["hardware"])


def seeds(config: Config) -> list[int]:
    return checks.as_list(config["seed"])


def identity(config: Config) -> Config:
    return checks.keys_apart_from(config | {"seed": seeds(config)}, _OPERATIONAL)


def departures(config: Config) -> list[str]:
    """Where `config` leaves the protocol, which is the defaults in controller.yaml."""
    wanted = checks.keys_apart_from(shipped_defaults("controller"), ("threads", *_OPERATIONAL))
    found = identity(config)
    return [f"{key} is {found[key]}, not {value}" for key, value in wanted.items() if found[key] != value]


def controller_folder(config: Config) -> Path:
    return result_folder(config, f"controller-width{config['width']}", identity(config))
