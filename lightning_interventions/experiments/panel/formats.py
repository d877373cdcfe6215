"""The formats of what a panel stores."""

from typing import Any, Literal

from typing_extensions import TypedDict

from lightning_interventions.experiments.common.stored import JsonFormat

Kind = Literal["protocol", "frozen stage", "exploratory"]


class _Grid(TypedDict):
    methods: list[str]
    depths: list[int]
    seeds: list[int]


class _Declaration(TypedDict):
    kind: Kind
    grid: _Grid
    prerequisites: dict[str, str] | None
    protocol_sha256: str
    thresholds_sha256: str


class _Manifest(_Declaration):
    settings: dict[str, dict[str, Any]]
    source: dict[str, Any]
    seals: dict[str, str]


class _Gate(_Declaration):
    verdict: str
    clauses: list[dict[str, Any]]


class _Ending(TypedDict):
    run: str
    record_sha256: str | None


MANIFEST = JsonFormat("panel.json", 1, _Manifest, checksum_key="panel_sha256", checksum_since=1)
GATE = JsonFormat("gate.json", 2, _Gate)
ENDING = JsonFormat("<the run's folder>.json", 1, _Ending, checksum_since=1)
