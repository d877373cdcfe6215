"""The study's stored JSON files, and the names that they use. Imports no torch."""

from typing import Any

from typing_extensions import TypedDict

from lightning_interventions.experiments.common.command import CommandOutput
from lightning_interventions.experiments.common.config import Threads
from lightning_interventions.experiments.common.stored import JsonFormat

Record = dict[str, Any]

BASELINE = "pruned"
FAMILIES = ("regrowth", "noise", "modulation", "signed_regrowth")
OUTCOMES = {
    "acute.combined": "combined stress",
    "acute.extreme": "extreme stress",
    "challenged.combined": "combined stress after the challenge",
}


class _Source(TypedDict):
    sha256: str


class _Hardware(TypedDict):
    device: str
    processor: str


class _Examples(TypedDict):
    train: int
    held_out: int


class _Origin(TypedDict):
    fingerprint: str
    model: str
    examples: _Examples
    source: _Source
    threads: Threads
    hardware: _Hardware
    versions: dict[str, str]


class _Manifest(_Origin):
    keys: Record
    first_step: Record | None
    short_names: dict[str, str | None] | None


class _Candidate(TypedDict):
    name: str
    family: str
    seed: int
    setting: Record


class _Results(_Origin):
    config: Record
    candidates: list[_Candidate]
    diverged: list[_Candidate]


class _Measurements(TypedDict):
    measured_from: str
    candidate: Record


FORMAT_VERSION = 2
RESULTS = JsonFormat("study.json", FORMAT_VERSION, _Results)
MEASUREMENTS = JsonFormat("measurements.json", FORMAT_VERSION, _Measurements)
MANIFEST = JsonFormat(
    "baseline.json",
    FORMAT_VERSION,
    _Manifest,
    # The store fills both in when the study goes on.
    migrations={1: lambda content: content | {"first_step": None, "short_names": None}},
)


def value(record: Record, path: str) -> Any:
    """The entry at a dotted path, in which a number is an index into a list. None if a step of it is missing."""
    found: Any = record
    for key in path.split("."):
        if found is None:
            return None
        found = found[int(key)] if isinstance(found, list) else found.get(key)
    return found


_CANDIDATE_FILES = (
    f"candidates/seed-*/{family}-{'[0-9a-f]' * 8}*.{kind}"
    for family in (BASELINE, *FAMILIES)
    for kind in ("ckpt", "json")
)
OUTPUT = CommandOutput(
    "study",
    page=f"{__package__}.report.page",
    marker=MANIFEST,
    files=(RESULTS.name, *_CANDIDATE_FILES),
    results=RESULTS.name,
)
