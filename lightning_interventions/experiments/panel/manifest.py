"""`panel.json`: what a panel was declared to be before its first run, and which runs have ended since."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lightning_interventions.experiments.common.identity import Values
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.stored import reading
from lightning_interventions.experiments.train.protocol import protocol_digest
from lightning_interventions.files import atomic_write, json_digest
from lightning_interventions.redaction import redact

from .formats import ENDING, MANIFEST, Kind
from .grid import Grid, Position
from .thresholds import thresholds

RUNS = "cells"
ENDINGS = ".interventions-ended"


@dataclass(frozen=True)
class PanelManifest:
    kind: Kind
    grid: Grid
    settings: dict[str, Values]
    """Of each method."""
    source: dict[str, Any] | None
    prerequisites: dict[str, str] | None = None
    protocol_sha256: str = field(default_factory=protocol_digest)
    thresholds_sha256: str = field(default_factory=lambda: json_digest(thresholds()))
    checksums: dict[str, str | None] = field(default_factory=dict)
    """Of each ended run's record, so that none can be deleted or replaced unseen. None if it was never learnt."""

    @property
    def is_exploratory(self) -> bool:
        return self.kind == "exploratory"

    def write(self, folder: OutputFolder) -> None:
        content = asdict(self)
        content["seals"] = {run: checksum for run, checksum in content.pop("checksums").items() if checksum}
        folder.write_json(MANIFEST, content)


def read_manifest(folder: Path) -> PanelManifest | None:
    if not (folder / MANIFEST.name).exists():
        return None
    content = MANIFEST.read(folder)
    with reading(folder / MANIFEST.name):
        del content["format_version"], content[MANIFEST.checksum_key]
        content["settings"] = redact(content["settings"])  # the first release stored credentials
        checksums = _endings(folder) | content.pop("seals")
        return PanelManifest(grid=Grid(**content.pop("grid")), checksums=checksums, **content)


def note_ending(folder: Path, run_folder: Path, position: Position, checksum: str | None) -> None:
    """Each run does this for itself, since the panel's own process may be killed before it looks again.

    It does so once just before its record is written, with no checksum, and once afterwards.
    """
    with atomic_write(folder / ENDINGS / f"{run_folder.name}.json") as file:
        file.write(ENDING.encode({"run": str(position), "record_sha256": checksum}))


def _endings(folder: Path) -> dict[str, str | None]:
    """A run that was killed between its two notes may have no record yet, but it must still have its folder."""
    notes = {file.stem: ENDING.read(file) for file in sorted(folder.glob(f"{ENDINGS}/*.json"))}
    ended = (note for name, note in notes.items() if note["record_sha256"] or not (folder / RUNS / name).exists())
    return {note["run"]: note["record_sha256"] for note in ended}
