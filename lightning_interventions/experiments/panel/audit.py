"""Checks that a folder's records are the panel's, each once and as it was written."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lightning_interventions.experiments.common.checks import changes, flatten
from lightning_interventions.experiments.train.formats import RECORD

from .grid import FROZEN_GRID, PROTOCOL_GRID, Position
from .manifest import PanelManifest
from .records import Entry, Fault, revision_name

AUDITED = ("test_accuracy", "test_loss", "diagnostics", "counters")


def audit(charter: PanelManifest, entries: list[Entry]) -> tuple[dict[Position, Entry], list[Fault]]:
    """The record of each cell that has one, and every fault but a cell's being still to run."""
    faults = [*_charter_faults(charter)]
    positions, frozen = set(charter.grid.positions()), set(_frozen_positions(charter))
    cells: dict[Position, Entry] = {}
    for entry in entries:
        position = entry.position
        if position not in positions:
            faults.append(Fault("foreign", f"{entry.name} is {position}, which is not in the panel's grid."))
            continue
        if not charter.is_exploratory:
            faults += [Fault(kind, f"{position}: {detail}") for kind, detail in entry.departures]
        # The frozen records were made apart, so their execution path and threads are their own.
        if position not in frozen and (changed := changes(charter.settings[position.method], entry.settings)):
            faults.append(Fault("foreign", f"{entry.name} is of another experiment: {'; '.join(changed)}."))
        elif position in cells:
            faults.append(Fault("duplicate", f"{position} has two records: {cells[position].name} and {entry.name}."))
        else:
            cells[position] = entry
            faults += [Fault(kind, f"{position}: {detail}") for kind, detail in _run_faults(entry.record)]
    faults += _seal_faults(charter, cells)
    faults += _data_faults(charter, cells)
    if not charter.is_exploratory:
        declared = [revision_name(charter.source)] if charter.source else []
        faults += mixed_revisions([entry for entry in cells.values() if entry.position not in frozen], declared)
        faults += mixed_revisions([entry for entry in cells.values() if entry.position in frozen], [])
    return cells, faults


def mixed_revisions(entries: list[Entry], declared: list[str]) -> list[Fault]:
    users: dict[str, list[str]] = defaultdict(list, {revision: [] for revision in declared})
    for entry in entries:
        for revision in sorted(entry.revisions):
            users[revision].append(str(entry.position))
    groups = [
        f"{revision} ({cells[0] if len(cells) == 1 else f'{len(cells)} cells'})" for revision, cells in users.items()
    ]
    return [Fault("mixed revisions", f"The records must share a revision: {'; '.join(groups)}.")] * (len(users) > 1)


def _frozen_positions(charter: PanelManifest) -> list[Position]:
    return FROZEN_GRID.positions() if charter.kind == "protocol" else []


def _charter_faults(charter: PanelManifest) -> Iterator[Fault]:
    shipped = PanelManifest(charter.kind, charter.grid, {}, None)
    if charter.thresholds_sha256 != shipped.thresholds_sha256:
        yield Fault("thresholds", "The gate's thresholds are not those that the panel started with.")
    if charter.is_exploratory:
        return
    grid = PROTOCOL_GRID if charter.kind == "protocol" else FROZEN_GRID
    if charter.protocol_sha256 != shipped.protocol_sha256 or charter.grid != grid:
        yield Fault("protocol", "The protocol is not the one that the panel started with.")
    if not charter.prerequisites:
        yield Fault("prerequisites", "The panel holds no declaration of the two earlier gates.")


def _data_faults(charter: PanelManifest, cells: dict[Position, Entry]) -> Iterator[Fault]:
    """A sweep may vary its data, but runs that name the same data must have seen the same images."""
    seen = defaultdict(set)
    for entry in cells.values():
        named = frozenset(item for item in entry.settings.items() if item[0].startswith("data."))
        seen[named if charter.is_exploratory else None].add(entry.fingerprint[:12])
    for fingerprints in seen.values():
        if len(fingerprints) > 1:
            yield Fault("mixed data", f"The records saw different images: {', '.join(sorted(fingerprints))}.")


def _seal_faults(charter: PanelManifest, cells: dict[Position, Entry]) -> Iterator[Fault]:
    found = {str(position): entry.record[RECORD.checksum_key] for position, entry in cells.items()}
    for cell, seal in charter.seals.items():
        if cell not in found:
            yield Fault("missing", f"{cell} was completed, and its record is gone or damaged: restore it.")
        elif found[cell] != seal:
            yield Fault("replaced", f"{cell} has another record than the one first completed: restore that one.")


def _run_faults(record: dict[str, Any]) -> Iterator[Fault]:
    if record["status"] != "finished":
        yield Fault("not finite", f"the run diverged. {record['reason']}")
        return
    audited = flatten({key: record[key] for key in AUDITED})
    if names := [name for name, value in audited if not _is_finite(value)]:
        yield Fault("not finite", f"{', '.join(names)} is NaN or infinite.")
    epochs, images = record["config"]["epochs"], record["data"]["train_images"]
    if record["counters"]["examples"] != epochs * images and record["config"]["hardware"]["devices"] == 1:
        trained = record["counters"]["examples"]
        yield Fault("epochs", f"it trained for {trained and trained / images:g} epochs, not {epochs}.")


def _is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_finite(point["value"]) for point in value)
    return type(value) in (int, float) and math.isfinite(value)
