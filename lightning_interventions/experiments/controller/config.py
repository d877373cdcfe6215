"""The config of a controller comparison. Its defaults, in conf/controller.yaml, are the protocol."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.config import (
    Count,
    Positive,
    RerunConfig,
    Section,
    Seed,
    Several,
    Threads,
    as_list,
)
from lightning_interventions.experiments.common.hardware import OneDeviceConfig
from lightning_interventions.experiments.common.hydra_values import shipped_defaults
from lightning_interventions.experiments.common.identity import Values
from lightning_interventions.machine_repair.learned.options import MAX_CYCLES, MAX_TRACE_ACTIONS, Arm


class CasesConfig(Section):
    """A set of repair problems: how many, and the arguments of their `Recipe`."""

    count: Annotated[int, Field(ge=1, le=1_000_000)]
    states: Annotated[int, Field(ge=3, le=32)]
    actions: Annotated[int, Field(ge=1, le=8)]
    observers: Annotated[int, Field(ge=1, le=8)]
    answers: Annotated[int, Field(ge=2, le=32)]
    traces: Annotated[int, Field(ge=1, le=2000)]
    longest: Annotated[int, Field(ge=1, le=MAX_TRACE_ACTIONS)]
    faults: Annotated[int, Field(ge=1, le=64)]
    withheld: Annotated[int, Field(ge=0, le=64)]


class GatesConfig(Section):
    deep_faults: Annotated[int, Field(ge=1, le=100_000)]
    audited: Annotated[int, Field(ge=64, le=4096)]


class ControllerConfig(RerunConfig):
    seed: Seed | Several[Seed]
    arms: Several[Arm]
    width: Annotated[int, Field(ge=2, le=4096)]
    memory: Annotated[int, Field(ge=1, le=4096)]
    cycles: Annotated[int, Field(ge=1, le=MAX_CYCLES)]
    epochs: Count
    batch_size: Count
    lr: Positive
    clip_norm: Positive | None
    threads: Threads
    train: CasesConfig
    unseen: CasesConfig
    larger: CasesConfig
    gates: GatesConfig
    hardware: OneDeviceConfig
    progress_bar: bool

    OPERATIONAL = (*RerunConfig.OPERATIONAL, "hardware")

    @model_validator(mode="after")
    def _damage_fits(self) -> Self:
        for name, cases in {"train": self.train, **self.test_sets}.items():
            if cases.faults + cases.withheld > (transitions := cases.states * cases.actions):
                raise InterventionError(
                    f"{name}.faults and {name}.withheld come to more than the {transitions} transitions of a machine."
                )
        return self

    @property
    def seeds(self) -> list[int]:
        return as_list(self.seed)

    @property
    def test_sets(self) -> dict[str, CasesConfig]:
        return {"unseen": self.unseen, "larger": self.larger}

    @classmethod
    def identity_of(cls, stored: Values) -> Values:
        return super().identity_of(stored | {"seed": as_list(stored["seed"])})

    def protocol_violations(self) -> list[str]:
        protocol, found = self.identity_of(shipped_defaults("controller")), self.identity()
        keys = [key for key in protocol if key != "threads" and found[key] != protocol[key]]
        return [f"{key} is {found[key]}, not {protocol[key]}" for key in keys]
