"""A panel's runs: every method at every depth with every seed."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from lightning_interventions.experiments.common.identity import Values
from lightning_interventions.experiments.train.config import TrainConfig
from lightning_interventions.experiments.train.protocol import SETTINGS


class Position(NamedTuple):
    method: str
    depth: int
    seed: int

    @classmethod
    def of(cls, config: Values) -> "Position":
        return cls(str(config["method"]["name"]), config["depth"], config["seed"])

    @classmethod
    def of_config(cls, config: TrainConfig) -> "Position":
        return cls(str(config.method.name), config.depth, config.seed)

    def __str__(self) -> str:
        return f"method={self.method} depth={self.depth} seed={self.seed}"


@dataclass(frozen=True)
class Grid:
    methods: list[str]
    depths: list[int]
    seeds: list[int]

    @classmethod
    def around(cls, positions: Iterable[Position]) -> "Grid":
        methods, depths, seeds = (sorted(set(axis)) for axis in zip(*positions, strict=True))
        ranks = {method: rank for rank, method in enumerate(PROTOCOL_GRID.methods)}
        return cls(sorted(methods, key=lambda method: ranks.get(method, len(ranks))), depths, seeds)

    def positions(self) -> list[Position]:
        return [Position(*axes) for axes in product(self.methods, self.depths, self.seeds)]

    def __str__(self) -> str:
        axes: dict[str, list[Any]] = {"method": self.methods, "depth": self.depths, "seed": self.seeds}
        return " ".join(f"{name}={','.join(map(str, values))}" for name, values in axes.items())


PROTOCOL_GRID = Grid(*(list(SETTINGS[key]) for key in ("method.name", "depth", "seed")))
FROZEN_GRID = Grid(["kp", "dynamic"], [20], PROTOCOL_GRID.seeds)
