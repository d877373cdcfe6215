"""A study's config. A key that could have no effect is an error. Imports no torch."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.config import (
    Count,
    Distinct,
    Fraction,
    NotNegative,
    Positive,
    RerunConfig,
    Section,
    Seed,
    Several,
    Threads,
    as_list,
)
from lightning_interventions.experiments.common.data import (
    OPERATIONAL_DATA_KEYS,
    Cifar10Config,
    DigitsConfig,
    FolderConfig,
    without_default_flip,
)
from lightning_interventions.experiments.common.hardware import OneDeviceConfig
from lightning_interventions.experiments.common.hydra_values import shipped_defaults
from lightning_interventions.experiments.common.identity import Values, flatten, is_under
from lightning_interventions.models.depth import blocks_per_stage

from .families import ModulationConfig, NoiseConfig, RegrowthConfig, SignedRegrowthConfig
from .results import FAMILIES

MAX_CANDIDATES = 100_000
BASELINE_KEYS = (
    *("model", "widths", "depth", "data", "epochs", "lr", "batch_size", "sparsity", "allocation"),
    *("include", "exclude", "sites", "execution", "threads"),
)
"""What every candidate in a folder must share."""

Probability = Annotated[float, Field(gt=0, lt=1)]
Pattern = Annotated[str, Field(description="a name pattern")]


class GaussianData(Section):
    name: Literal["gaussians"]
    train_size: Count
    test_size: Count


class UserData(Section):
    """The loaders that `run_study` is given."""

    name: Literal["own"]


class NoiseLevel(Section):
    xi: NotNegative
    sigma: NotNegative


class StressConfig(Section):
    combined: NoiseLevel
    extreme: NoiseLevel
    profile: Distinct[Positive]


class CertificateConfig(Section):
    delta: Probability
    sigmas: Distinct[Positive]


class Limits(Section):
    steps: NotNegative | None
    examples: NotNegative | None
    births: NotNegative | None
    bias_change: NotNegative | None
    damping_change: NotNegative | None
    noise_change: NotNegative | None


class SearchConfig(Section):
    trials: Annotated[int, Field(ge=0, le=100)]
    regrowth: Literal["fraction", "epochs", "lr"]
    noise: Literal["epochs", "lr"]
    modulation: Literal["damping", "epochs", "lr"]
    signed_regrowth: Literal["fraction", "epochs", "lr"]

    def key_of(self, family: str) -> str:
        return getattr(self, family)


class CalibrationConfig(Section):
    slope: NotNegative | None
    error: NotNegative


class StudyConfig(RerunConfig):
    seed: Seed | Several[Seed]
    data: Annotated[GaussianData | DigitsConfig | Cifar10Config | FolderConfig | UserData, Field(discriminator="name")]
    model: Literal["mlp", "resnet"] | None
    widths: Annotated[list[Annotated[int, Field(ge=1, le=16384)]], Field(min_length=1)] | None
    depth: int | None

    epochs: Annotated[int, Field(ge=0)]
    lr: Positive | None
    batch_size: Count
    sparsity: Annotated[float, Field(ge=0, lt=1)]
    allocation: Literal["layer", "global", "erk"]
    include: Pattern | Several[Pattern] | None
    exclude: Pattern | Several[Pattern] | None
    sites: Pattern | Several[Pattern] | None

    regrowth: RegrowthConfig | None
    noise: NoiseConfig | None
    modulation: ModulationConfig | None
    signed_regrowth: SignedRegrowthConfig | None

    stress: StressConfig
    challenge: Fraction
    certificate: CertificateConfig
    delta: Probability

    target: Positive | Several[Positive] | None
    tolerance: Probability
    match_on: Literal["weight_displacement", "l2_displacement", "rms_displacement"]
    limits: Limits
    search: SearchConfig
    calibration: CalibrationConfig

    hardware: OneDeviceConfig
    execution: Literal["auto", "eager", "tuned"]
    threads: Threads | None
    workers: Threads | None
    progress_bar: bool

    OPERATIONAL = (*RerunConfig.OPERATIONAL, *OPERATIONAL_DATA_KEYS, "hardware.kind", "hardware.policy")

    @classmethod
    @override
    def identity_of(cls, stored: Values) -> Values:
        return without_default_flip(super().identity_of(stored))

    @property
    def seeds(self) -> list[int]:
        return as_list(self.seed)

    @property
    def targets(self) -> list[float]:
        return [] if self.target is None else as_list(self.target)

    @property
    def families(self) -> dict[str, Values]:
        """The keys of each family that takes part."""
        given = {name: family.values() for name in FAMILIES if (family := getattr(self, name)) is not None}
        return {name: keys for name, keys in given.items() if keys.get("fraction", 0) is not None}

    @property
    def candidates_per_seed(self) -> int:
        return sum(math.prod(len(as_list(value)) for value in keys.values()) for keys in self.families.values())

    @property
    def model_name(self) -> str:
        return self.model or ("mlp" if self.data.name == "gaussians" else "resnet")

    def baseline_identity(self) -> Values:
        return {key: value for key, value in self.identity().items() if is_under(key, BASELINE_KEYS)}

    def study_folder(self) -> Path:
        location = self.data.location() if isinstance(self.data, FolderConfig) else {}
        identity = self.identity() | location | {"workers": None}
        return self.folder(f"study-{self.data.name}-{self.model_name}", identity)

    def require_scoring_batches(self, available: int) -> None:
        """Scoring reads the training data once at most. The default stands for all of a shorter loader."""
        for family, keys in self.families.items():
            asked = keys.get("scoring_batches", 0)
            if asked != defaults()[family].get("scoring_batches") and max(as_list(asked)) > available:
                raise InterventionError(
                    f"{family}.scoring_batches has no effect above {available}, the number of training batches."
                )

    @model_validator(mode="after")
    def _model_suits_the_data(self) -> Self:
        unused, value = ("depth", self.depth) if self.model_name == "mlp" else ("widths", self.widths)
        if value is not None:
            raise InterventionError(f"{unused} has no effect on model={self.model_name}: leave it out.")
        if self.depth is not None:
            blocks_per_stage(self.depth)
        if self.data.name == "gaussians" and self.model_name == "resnet":
            raise InterventionError("model=resnet needs images: add data=digits, data=folder or data=cifar10.")
        return self

    @model_validator(mode="after")
    def _families_can_be_compared(self) -> Self:
        if not self.families:
            raise InterventionError("Every family is left out, so there is nothing to compare.")
        if (count := self.candidates_per_seed * len(self.seeds)) > MAX_CANDIDATES:
            raise InterventionError(f"These lists give {count:,} candidates, and a study takes {MAX_CANDIDATES:,}.")
        if self.sparsity == 0 and {"regrowth", "signed_regrowth"} & self.families.keys():
            raise InterventionError("sparsity=0 leaves nothing to regrow: raise it, or add regrowth=null.")
        if self.targets and len(self.families) < 2:
            raise InterventionError("target= matches families with each other, so it needs at least two.")
        return self

    @model_validator(mode="after")
    def _every_changed_key_acts(self) -> Self:
        idle = {f"search.{family}": f"{family} is left out" for family in FAMILIES if family not in self.families}
        if self.signed_regrowth and self.signed_regrowth.fraction is None:
            idle["signed_regrowth"] = "signed_regrowth.fraction is null"
        if not self.targets:
            idle |= dict.fromkeys(("search", "calibration"), "there is no target")
        if self.calibration.slope is None:
            idle["calibration"] = "calibration.slope is null"
        if self.epochs == 0 and self.lr is not None:
            idle["lr"] = "epochs is 0"
        unchanged = dict(flatten(defaults()))
        for key, value in flatten(self.values()):
            for parent, reason in idle.items():
                if is_under(key, [parent]) and value != unchanged[key]:
                    raise InterventionError(f"{key} would have no effect, since {reason}.")
        return self


def defaults() -> Values:
    return shipped_defaults("study")
