"""The config of a training run. Its defaults are in conf/train.yaml. Imports no torch."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.config import (
    Count,
    NotNegative,
    Positive,
    RerunConfig,
    Section,
    Seed,
    Target,
    Threads,
)
from lightning_interventions.experiments.common.data import OPERATIONAL_DATA_KEYS, ImageDataConfig, without_default_flip
from lightning_interventions.experiments.common.hardware import HardwareConfig
from lightning_interventions.experiments.common.identity import Values
from lightning_interventions.models.depth import blocks_per_stage

Size = Annotated[int, Field(ge=1, le=10**12)]


def _is_depth(depth: object) -> object:
    blocks_per_stage(depth)
    return depth


class MethodConfig(Section):
    name: Annotated[str | int, Field(description="a name")]
    rule: Target
    hidden_lr_scale: Positive


class DiagnosticsConfig(Section):
    enabled: bool
    alignment_every: Count
    alignment_images: Size
    audit_every: Count


class TrainConfig(RerunConfig):
    depth: Annotated[int, BeforeValidator(_is_depth)]
    seed: Seed
    epochs: Size
    batch_size: Size
    lr: Positive
    momentum: Annotated[float, Field(ge=0, lt=1)]
    weight_decay: NotNegative
    accumulate: Size
    clip_norm: Positive | None
    optimizer_reset: Literal["phase", "never"]
    execution: Literal["auto", "eager", "tuned"]
    threads: Threads | None
    diagnostics: DiagnosticsConfig
    progress_bar: bool
    method: MethodConfig
    data: ImageDataConfig
    callbacks: dict[str, Target] | None = None
    hardware: HardwareConfig
    logger: dict[str, Target] | None = None

    OPERATIONAL = (*RerunConfig.OPERATIONAL, *OPERATIONAL_DATA_KEYS, "logger", "hardware.kind", "hardware.policy")

    @model_validator(mode="after")
    def _every_process_has_an_image(self) -> Self:
        if self.batch_size < self.hardware.devices:
            raise InterventionError("The devices share each batch, so batch_size must be at least hardware.devices.")
        return self

    @classmethod
    @override
    def identity_of(cls, stored: Values) -> Values:
        return without_default_flip(super().identity_of(stored))

    def run_folder(self) -> Path:
        label = f"{self.data.name}-{self.method.name}-depth{self.depth}-seed{self.seed}"
        return self.folder(label, self.identity() | self.data.location())
