"""`panel.json`: what a panel was declared to be before its first cell ran."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.train.protocol import protocol_digest
from lightning_interventions.files import json_digest, read_json, write_json

from .grid import Grid
from .thresholds import thresholds

FORMAT_VERSION = 1
CHARTER = "panel.json"
SEAL = "panel_sha256"
Kind = Literal["protocol", "frozen stage", "exploratory"]


@dataclass(frozen=True)
class PanelManifest:
    kind: Kind
    grid: Grid
    settings: dict[str, Config]
    """Of each method."""
    source: dict[str, Any] | None
    prerequisites: dict[str, str] | None = None
    protocol_sha256: str = field(default_factory=protocol_digest)
    thresholds_sha256: str = field(default_factory=lambda: json_digest(thresholds()))
    seals: dict[str, str] = field(default_factory=dict)
    """Of the records completed so far, by cell, so that none can be deleted or replaced unseen."""

    @property
    def is_exploratory(self) -> bool:
        return self.kind == "exploratory"

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_json(folder / CHARTER, content | {SEAL: json_digest(content)})


def read_charter(folder: Path) -> PanelManifest | None:
    if not (path := folder / CHARTER).exists():
        return None
    content = read_json(path, FORMAT_VERSION)
    if content.pop(SEAL, None) != json_digest(content):
        raise InterventionError(f"{path} was edited: it does not match its {SEAL}. Restore it.")
    del content["format_version"]
    return PanelManifest(grid=Grid(**content.pop("grid")), **content)
