"""The format of quantum.json."""

from pathlib import Path
from typing import Any, Literal, NotRequired, cast, get_args

from typing_extensions import TypedDict

from lightning_interventions.experiments.common.command import CommandOutput
from lightning_interventions.experiments.common.stored import JsonFormat

from .config import TaskName

BudgetName = Literal["exact", "generator", "component"]
ScoreName = Literal["success", "noisy", "challenged"]
BUDGETS: tuple[BudgetName, ...] = get_args(BudgetName)
SCORES: tuple[ScoreName, ...] = get_args(ScoreName)


class Source(TypedDict):
    sha256: str


class NetworkResult(TypedDict):
    name: str
    nodes: list[str]
    couplings: int
    rates: int
    on_markov_boundary: bool
    hbar: NotRequired[float]


class Curve(TypedDict):
    times: list[float]
    success: list[float]


class Populations(TypedDict):
    """At the curve's times."""

    nodes: dict[str, list[float]]
    others: list[float] | None
    sink: list[float] | None
    lost: list[float] | None


class TaskResult(TypedDict):
    name: TaskName
    time: float
    source: str
    target: str
    sink_rate: float
    success: float
    closed_form: float | None
    curve: Curve
    populations: NotRequired[Populations]


class CalibrationResult(TypedDict):
    contrast: float
    systematic: float
    shots_needed: int | None
    shots: int
    observed: float
    bound: float
    rejects: bool


class Scores(TypedDict):
    success: float
    noisy: float
    challenged: float


class CandidateResult(Scores):
    family: str
    setting: str
    edges: list[list[str]]
    strengths: dict[str, float]
    budget: dict[BudgetName, float | None]


class MatchedChange(Scores):
    spent: float
    regrown: float
    """The number of edges, of which the last may be partly restored."""
    strengths: dict[str, float]


class MatchedResult(TypedDict):
    family: str
    setting: str
    budget: float
    change: MatchedChange | None
    """None if no amount of the intervention was found to spend the budget."""


class Matched(TypedDict):
    measure: BudgetName
    candidates: list[MatchedResult]


class StudyResult(TypedDict):
    intact: Scores
    candidates: list[CandidateResult]
    matched: NotRequired[Matched]


class Results(TypedDict):
    config: dict[str, Any]
    source: NotRequired[Source]
    """Format 1 lacks the checksum and every field that is not required, and is otherwise the same."""
    network: NetworkResult
    task: TaskResult
    calibration: CalibrationResult | None
    study: StudyResult | None


RESULTS = JsonFormat("quantum.json", 2, Results)


def read_results(folder: Path) -> Results:
    return cast(Results, RESULTS.read(folder / RESULTS.name))


OUTPUT = CommandOutput("quantum", page=f"{__package__}.report.page", marker=RESULTS)
