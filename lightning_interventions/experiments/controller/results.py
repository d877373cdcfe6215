"""The files that a controller comparison stores. docs/controller.md explains each key."""

from typing import Any

from typing_extensions import TypedDict

from lightning_interventions.experiments.common.command import CommandOutput
from lightning_interventions.experiments.common.stored import JsonFormat


class _Scores(TypedDict):
    exact: float
    damaged: float
    broken: float
    blind_null: float
    blind_excess: float | None  # null if the fit diverged


class _TestScores(TypedDict):
    unseen: _Scores
    larger: _Scores


class _Result(TypedDict):
    seed: int
    contender: str
    scores: _TestScores


class _Gate(TypedDict):
    claim: str
    passed: bool


class _Source(TypedDict):
    sha256: str


class _Environment(TypedDict):
    source: _Source
    device: str


class _Start(_Environment):
    config: dict[str, Any]
    resumes: list[_Environment]


class _Comparison(_Start):
    protocol_violations: list[str]
    receipt: dict[str, int]
    gates: list[_Gate]
    deep_faults: dict[str, _Scores]
    results: list[_Result]


class _Fit(TypedDict):
    config: dict[str, Any]
    result: _Result


RESULTS = JsonFormat("controller.json", 2, _Comparison, migrations={1: lambda content: content | {"resumes": []}})
START = JsonFormat("fits/start.json", 1, _Start, checksum_since=1)
"""Written before the first fit, so that a rerun can tell whose fits it finds."""
FIT = JsonFormat("result.json", 2, _Fit)
FIT_FOLDERS = "fits/*-seed[0-9]*"
FIRST_RELEASE_FIT_FOLDERS = f"fits/{'[0-9a-f]' * 8}/*-seed[0-9]*"


OUTPUT = CommandOutput("controller", page=f"{__package__}.report.page", marker=RESULTS)
