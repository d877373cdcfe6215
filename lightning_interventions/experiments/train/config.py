"""Checks a training config, and picks out the keys that decide a run's result. Imports no torch."""

from pathlib import Path

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import (
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SEED,
    SWITCH,
    Check,
    Config,
    number,
    one_of,
    or_null,
    whole,
)
from lightning_interventions.experiments.common.own_folder import result_folder
from lightning_interventions.models.depth import blocks_per_stage
from lightning_interventions.strategy.devices.policy import DevicePolicy, implied_policy

CHECKS: dict[str, Check] = {
    "seed": SEED,
    "epochs": whole(1),
    "batch_size": whole(1),
    "lr": POSITIVE,
    "momentum": number(lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "weight_decay": NOT_NEGATIVE,
    "accumulate": whole(1),
    "clip_norm": or_null(POSITIVE),
    "optimizer_reset": one_of("phase", "never"),
    "execution": one_of("auto", "eager", "tuned"),
    "threads": or_null(whole(1, 1024)),
    "method.name": (lambda value: value is not None, "a name"),
    "method.rule._target_": (lambda value: isinstance(value, str), "the path of a class"),
    "method.hidden_lr_scale": POSITIVE,
    "data.name": one_of("cifar10", "folder", "digits"),
    "data.size": whole(8, 2048),
    "data.train_size": or_null(whole(1)),
    "data.test_size": or_null(whole(1)),
    "data.augment": SWITCH,
    "hardware.kind": one_of("auto", "any", "cpu", "policy"),
    "hardware.devices": whole(1),
    "diagnostics.enabled": SWITCH,
    "diagnostics.alignment_every": whole(1),
    "diagnostics.alignment_images": whole(1),
    "diagnostics.audit_every": whole(1),
    **checks.FOLDERS,
    "resume": SWITCH,
    "fresh": SWITCH,
    "progress_bar": SWITCH,
}
_CHECKED_ELSEWHERE = ("depth", "callbacks", "logger", "method.rule", "hardware.policy", "data.root", "data.url")
_OPTIONAL = ("data.size", "data.train_size", "data.test_size")
_OPERATIONAL = (
    *("runs", "out", "resume", "fresh", "progress_bar", "logger"),
    *("hardware.kind", "hardware.policy", "data.root", "data.url"),
)


def check_settings(config: Config) -> None:
    blocks_per_stage(config.get("depth"))
    checks.check_keys(config, CHECKS, _OPTIONAL, _CHECKED_ELSEWHERE)
    check_combinations(config)


def check_combinations(config: Config) -> None:
    """For any verb with the `data` and `hardware` groups, and the `resume` and `fresh` keys."""
    if not PATH[0](config["data"].get("root", "unused")):
        raise InterventionError("Set data.root to the folder that holds the images, in train/ and test/.")
    check_hardware(config["hardware"])
    if config["resume"] and config["fresh"]:
        raise InterventionError("resume=true goes on with a run and fresh=true starts it again: give only one.")


def check_hardware(hardware: Config) -> None:
    if hardware.get("policy") and hardware["kind"] != "policy":
        raise InterventionError("hardware.policy applies only with hardware.kind=policy: set that too.")


def device_policy(hardware: Config) -> DevicePolicy | None:
    """The policy that the `hardware` group names, or that it implies on this host."""
    if hardware["kind"] != "policy":
        return implied_policy(hardware["kind"], hardware["devices"])
    try:
        return DevicePolicy(**hardware.get("policy", {}), count=hardware["devices"])
    except TypeError as error:
        raise InterventionError(f"hardware.policy takes devices, model, host and memory_gib ({error}).") from error


def identity(config: Config) -> Config:
    """The keys that affect the result. Where the data lies does not: its fingerprint is compared instead."""
    return checks.keys_apart_from(config, _OPERATIONAL)


def data_location(config: Config) -> Config:
    """What tells one image folder's runs from another's, before their images are read."""
    is_folder = config["data"]["name"] == "folder"
    return {"data.root": str(Path(config["data"]["root"]).expanduser().resolve())} if is_folder else {}


def run_folder(config: Config) -> Path:
    keys = identity(config) | data_location(config)
    label = f"{config['data']['name']}-{config['method']['name']}-depth{config['depth']}-seed{config['seed']}"
    return result_folder(config, label, keys)
