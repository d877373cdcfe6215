"""Checks a study's config: every key acts or is refused. Imports no torch."""

import math
from pathlib import Path

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import (
    NOT_NEGATIVE,
    POSITIVE,
    SEED,
    SHARE,
    Check,
    Config,
    as_list,
    list_of,
    number,
    one_of,
    or_list,
    or_null,
    whole,
)
from lightning_interventions.experiments.common.own_folder import result_folder
from lightning_interventions.experiments.train import config as settings
from lightning_interventions.models.depth import blocks_per_stage

from .candidates import FAMILIES, defaults, families
from .search import RANGES

MAX_CANDIDATES = 100_000


def _is_widths(value: object) -> bool:
    return isinstance(value, list) and value != [] and all(map(whole(1, 16384)[0], value))


_CHANCE = number(lambda value: 0 < value < 1, "above 0 and below 1")
_PATTERNS = or_null(or_list((lambda value: isinstance(value, str), "a name pattern")))
_SIGMAS: Check = (lambda value: value == [] or list_of(POSITIVE)[0](value), "a list of distinct positive numbers")
_SETTINGS: dict[str, Check] = {
    **dict.fromkeys(("fraction", "damping"), SHARE),
    **dict.fromkeys(("epochs", "scoring_batches"), whole(1)),
    **dict.fromkeys(("std", "step_size", "start", "end"), NOT_NEGATIVE),
    "lr": POSITIVE,
    "activation": or_null(one_of("tanh", "relu")),
}
_AS_IN_TRAINING = ("batch_size", "execution", "threads", "hardware.kind", "resume", "fresh", "progress_bar")
_DATA = ("data.size", "data.train_size", "data.test_size", "data.augment")
CHECKS: dict[str, Check] = {
    **{key: settings.CHECKS[key] for key in (*_AS_IN_TRAINING, *_DATA)},
    **checks.FOLDERS,
    "seed": or_list(SEED),
    "model": or_null(one_of("mlp", "resnet")),
    "widths": or_null((_is_widths, "a list of whole numbers from 1 to 16384")),
    "data.name": one_of("gaussians", "cifar10", "folder", "digits", "own"),
    "hardware.devices": (lambda value: value == 1, "1, since a candidate trains on one device"),
    "workers": or_null(whole(1, 1024)),
    "epochs": whole(0),
    "lr": or_null(POSITIVE),
    "sparsity": number(lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "allocation": one_of("layer", "global", "erk"),
    **dict.fromkeys(("include", "exclude", "sites"), _PATTERNS),
    **{f"stress.{name}.{level}": NOT_NEGATIVE for name in ("combined", "extreme") for level in ("xi", "sigma")},
    **dict.fromkeys(("stress.profile", "certificate.sigmas"), _SIGMAS),
    **dict.fromkeys(("certificate.delta", "delta", "tolerance"), _CHANCE),
    "challenge": SHARE,
    "target": or_null(or_list(POSITIVE)),
    "match_on": one_of("weight_displacement", "l2_displacement", "rms_displacement"),
    "search.trials": whole(0, 100),
    "calibration.slope": or_null(NOT_NEGATIVE),
    "calibration.error": NOT_NEGATIVE,
}
_BASELINE = (
    *("model", "widths", "depth", "data", "epochs", "lr", "batch_size", "sparsity", "allocation"),
    *("include", "exclude", "sites", "execution", "threads"),
)


def check_study(config: Config) -> None:
    usual = defaults()
    wanted = CHECKS | {f"limits.{key}": or_null(NOT_NEGATIVE) for key in usual["limits"]}
    for family in FAMILIES:
        wanted[f"search.{family}"] = one_of(*(key for key in usual[family] if key in RANGES))
        if config.get(family, {}) is None:
            wanted[family] = (lambda value: True, "null")
        else:
            wanted |= {f"{family}.{key}": or_list(_SETTINGS[key]) for key in usual[family]}
    if "signed_regrowth.fraction" in wanted:
        wanted["signed_regrowth.fraction"] = or_null(wanted["signed_regrowth.fraction"])
    checks.check_keys(config, wanted, _DATA, ("depth", "data.root", "data.url", "hardware.policy"))
    settings.check_combinations(config)
    _check_subject(config)
    _check_effects(config)


def check_scoring_batches(config: Config, batches: int) -> None:
    """Scoring reads the training data once at most. The default stands for all of a shorter loader."""
    for family in {"regrowth", "signed_regrowth"}.intersection(families(config)):
        asked = config[family]["scoring_batches"]
        if asked != defaults()[family]["scoring_batches"] and max(as_list(asked)) > batches:
            raise InterventionError(
                f"{family}.scoring_batches has no effect above {batches}, the number of training batches."
            )


def model_name(config: Config) -> str:
    return config["model"] or ("mlp" if config["data"]["name"] == "gaussians" else "resnet")


def baseline_keys(config: Config) -> Config:
    """The keys that every candidate in a folder must share."""
    return {key: value for key, value in settings.identity(config).items() if checks.is_under(key, _BASELINE)}


def study_folder(config: Config) -> Path:
    keys = settings.identity(config | {"workers": None}) | settings.data_location(config)
    label = f"study-{config['data']['name']}-{model_name(config)}"
    return result_folder(config, label, keys)


def _check_subject(config: Config) -> None:
    data, model = config["data"], model_name(config)
    unused = "depth" if model == "mlp" else "widths"
    if config[unused] is not None:
        raise InterventionError(f"{unused} has no effect on model={model}: leave it out.")
    if config["depth"] is not None:
        blocks_per_stage(config["depth"])
    if data["name"] == "gaussians":
        if model == "resnet":
            raise InterventionError("model=resnet needs images: add data=digits, data=folder or data=cifar10.")
        if data.keys() != {"name", "train_size", "test_size"} or None in data.values():
            raise InterventionError("data=gaussians takes train_size and test_size, each a whole number, and no more.")


def _check_effects(config: Config) -> None:
    usual, present = defaults(), families(config)
    if not present:
        raise InterventionError("Every family is left out, so there is nothing to compare.")
    count = sum(math.prod(len(as_list(value)) for value in config[family].values()) for family in present)
    if (count := count * len(as_list(config["seed"]))) > MAX_CANDIDATES:
        raise InterventionError(f"These lists give {count:,} candidates, and a study takes {MAX_CANDIDATES:,}.")
    if config["sparsity"] == 0 and {"regrowth", "signed_regrowth"} & set(present):
        raise InterventionError("sparsity=0 leaves nothing to regrow: raise it, or add regrowth=null.")
    if config["target"] is not None and len(present) < 2:
        raise InterventionError("target= matches families with each other, so it needs at least two.")

    idle = {f"search.{family}": f"{family} is left out" for family in FAMILIES if family not in present}
    idle |= {family: f"{family}.fraction is null" for family in FAMILIES if config[family] and family not in present}
    if config["target"] is None:
        idle |= dict.fromkeys(("search", "calibration"), "there is no target")
    if config["calibration"]["slope"] is None:
        idle["calibration"] = "calibration.slope is null"
    if config["epochs"] == 0 and config["lr"] is not None:
        idle["lr"] = "epochs is 0"
    unchanged = dict(checks.flatten(usual))
    for key, value in checks.flatten(config):
        for parent, reason in idle.items():
            if checks.is_under(key, [parent]) and value != unchanged[key]:
                raise InterventionError(f"{key} would have no effect, since {reason}.")
