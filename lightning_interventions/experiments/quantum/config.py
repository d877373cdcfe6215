"""Checks a quantum config, and fills in its task's defaults."""

from typing import Any

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import (
    NOT_NEGATIVE,
    PATH,
    POSITIVE,
    SEED,
    SHARE,
    Check,
    Config,
    list_of,
    number,
    one_of,
    or_null,
    whole,
)
from lightning_interventions.experiments.quantum.report.text import FAMILIES

SHAPES = ("chain", "ring", "star", "complete", "random")
CONTROLS = ("couplings", "link", "detuning", "dephasing", "rates")
_QUBIT = {"shape": "chain", "size": 2, "coupling": 0.5, "rate": 0.0, "dephasing": 0.4}
# Each task's time and network.
DEFAULTS: dict[str, tuple[float, Config]] = {
    "transport": (3.0, {"shape": "random", "size": 6, "coupling": 1.0, "rate": 0.0, "dephasing": 0.1}),
    "phase": (1.0, _QUBIT | {"dephasing": 0.5}),
    "conversion": (1.0, _QUBIT),
}
_NUMBER = number(lambda value: True, "a number")
_NODE: Check = (lambda value: type(value) in (int, str), "a node's name (quote one that looks like a number or true)")
_LEVELS: Check = (
    lambda value: isinstance(value, list) and 0 < len(value) <= 1000 and all(map(NOT_NEGATIVE[0], value)),
    "a list of 1 to 1000 numbers of at least 0",
)
_FAMILIES = list_of(one_of(*FAMILIES))
CHECKS: dict[str, Check] = {
    "task": one_of(*DEFAULTS),
    "time": or_null(POSITIVE),
    "points": whole(2, 100_000),
    "source": or_null(_NODE),
    "target": or_null(_NODE),
    "sink_rate": NOT_NEGATIVE,
    "seed": SEED,
    "network.file": or_null(PATH),
    "network.shape": or_null(one_of(*SHAPES)),
    "network.size": or_null(whole(2, 8192)),
    "network.coupling": or_null(_NUMBER),
    "network.rate": or_null(NOT_NEGATIVE),
    "network.dephasing": or_null(NOT_NEGATIVE),
    **{f"calibration.{key}": SHARE for key in ("preparation", "channel", "measurement")},
    "calibration.delta": number(lambda value: 0 < value < 1, "a number between 0 and 1"),
    "calibration.shots": whole(1, 10**15),
    "study.families": (lambda value: value == [] or _FAMILIES[0](value), _FAMILIES[1]),
    "study.kind": one_of("couplings", "rates"),
    "study.prune": or_null(whole(0)),
    "study.regrow": or_null(list_of(whole(1))),
    "study.noise.schedule": _LEVELS,
    "study.noise.controls": list_of(one_of(*CONTROLS)),
    "study.noise.limits": list_of(POSITIVE),
    "study.modulation.controls": list_of(one_of(*CONTROLS)),
    "study.modulation.strengths": list_of(_NUMBER),
    **{f"study.challenge.{key}": NOT_NEGATIVE for key in ("coupling_scale", "rate_scale", "dephasing", "disorder")},
    "study.exact_up_to": whole(0, 32),
    **checks.FOLDERS,
    "fresh": checks.SWITCH,
}


def check_quantum(config: Config) -> None:
    checks.check_keys(config, CHECKS)
    network, modulation = config["network"], config["study"]["modulation"]
    if network["file"] is not None:
        for key in ("shape", "size", "coupling", "rate"):
            if network[key] is not None:
                raise InterventionError(f"network.{key} is for a built-in network: drop it, or drop network.file.")
    if min(modulation["strengths"]) < 0 and {"dephasing", "rates"} & set(modulation["controls"]):
        raise InterventionError("study.modulation.strengths may be negative only for couplings, link and detuning.")


def with_defaults(config: Config) -> Config:
    time, network = DEFAULTS[config["task"]]
    given: dict[str, Any] = {key: value for key, value in config["network"].items() if value is not None}
    return config | {"time": config["time"] or time, "network": given if "file" in given else network | given}
