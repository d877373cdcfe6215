"""The candidates that a config asks for. Imports no torch."""

from dataclasses import dataclass, field
from itertools import product

from lightning_interventions.experiments.common.config import as_list
from lightning_interventions.experiments.common.identity import Values, keys_apart_from
from lightning_interventions.files import json_digest

from .config import StudyConfig, defaults
from .results import BASELINE

HASH_DIGITS = 32


@dataclass(frozen=True)
class Candidate:
    """One setting of one family, for one seed. Its result depends on nothing else but the baseline."""

    seed: int
    family: str
    setting: Values = field(compare=False)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        setting_hash = json_digest(keys_apart_from(self.setting, ()))[:HASH_DIGITS]
        object.__setattr__(self, "name", f"{self.family}-{setting_hash}")

    @property
    def epochs(self) -> int:
        return self.setting["epochs"]

    @property
    def lr(self) -> float | None:
        return self.setting["lr"]

    @property
    def label(self) -> str:
        """The family, with its first key and any other that is not the default."""
        usual = defaults().get(self.family, {})
        lead = "epochs" if self.family == "noise" else next(iter(usual), None)
        shown = [(key, value) for key, value in self.setting.items() if usual and (key == lead or value != usual[key])]
        return " ".join([self.family, *(f"{key}={value}" for key, value in shown)])


def baseline(config: StudyConfig, seed: int) -> Candidate:
    return Candidate(seed, BASELINE, {"sparsity": config.sparsity, "epochs": config.epochs, "lr": config.lr})


def listed(config: StudyConfig, seed: int) -> list[Candidate]:
    return [
        Candidate(seed, family, dict(zip(keys, values, strict=True)))
        for family, keys in config.families.items()
        for values in product(*map(as_list, keys.values()))
    ]


def search_start(config: StudyConfig, family: str) -> Values:
    """A list gives way to the default, so that no search depends on which candidates are listed."""
    usual = defaults()[family] | ({"fraction": 0.5} if family == "signed_regrowth" else {})
    return {key: usual[key] if isinstance(value, list) else value for key, value in config.families[family].items()}
