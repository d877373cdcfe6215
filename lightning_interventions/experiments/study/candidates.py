"""The candidates that a config asks for. Imports no torch."""

from dataclasses import dataclass, field
from itertools import product

from lightning_interventions.experiments.common.checks import Config, as_list, folder_name, keys_apart_from
from lightning_interventions.experiments.common.hydra_values import shipped_defaults

from .results import BASELINE, FAMILIES


@dataclass(frozen=True)
class Candidate:
    """One candidate of one seed. Its result depends on nothing else but the baseline."""

    seed: int
    family: str
    setting: Config = field(compare=False)
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", folder_name(self.family, keys_apart_from(self.setting, ())))

    @property
    def label(self) -> str:
        """The family, with its first key and any other that is not the default."""
        usual = defaults().get(self.family, {})
        lead = "epochs" if self.family == "noise" else next(iter(usual), None)
        shown = [(key, value) for key, value in self.setting.items() if usual and (key == lead or value != usual[key])]
        return " ".join([self.family, *(f"{key}={value}" for key, value in shown)])


def defaults() -> Config:
    return shipped_defaults("study")


def targets(config: Config) -> list[float]:
    return [] if config["target"] is None else as_list(config["target"])


def families(config: Config) -> list[str]:
    return [name for name in FAMILIES if config[name] is not None and config[name].get("fraction", 0) is not None]


def baseline(config: Config, seed: int) -> Candidate:
    return Candidate(seed, BASELINE, {key: config[key] for key in ("sparsity", "epochs", "lr")})


def listed(config: Config, seed: int) -> list[Candidate]:
    return [
        Candidate(seed, family, dict(zip(config[family], values, strict=True)))
        for family in families(config)
        for values in product(*map(as_list, config[family].values()))
    ]


def most_at_once(config: Config) -> int:
    """The most candidates that do not wait for each other."""
    return len(as_list(config["seed"])) * max(len(listed(config, 0)), len(targets(config)) * len(families(config)))


def search_start(config: Config, family: str) -> Config:
    """A list gives way to the default, so that no search depends on which candidates are listed."""
    usual = defaults()[family] | ({"fraction": 0.5} if family == "signed_regrowth" else {})
    return {key: usual[key] if isinstance(value, list) else value for key, value in config[family].items()}
