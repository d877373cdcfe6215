"""The verdict on a folder of records."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_interventions.errors import EXIT_FAILED, InterventionError
from lightning_interventions.experiments.common.own_folder import MARKS
from lightning_interventions.experiments.panel.report.gate_text import FORMAT_VERSION, GATE
from lightning_interventions.experiments.train.formats import MANIFEST, RECORD
from lightning_interventions.files import as_stored, write_json

from .audit import audit, mixed_revisions
from .clauses import judge_clauses
from .grid import PROTOCOL_GRID, Grid
from .groups import summarise
from .manifest import CHARTER, PanelManifest, read_charter
from .measures import Results
from .records import Entry, Fault, read_records
from .thresholds import thresholds
from .variants import named_by_variant

# Only the protocol's own panel can exit with 0.
EXIT_STATUSES = {"pass": 0, "fail": EXIT_FAILED, "incomplete": 3, "criteria met": 4}


def judge(folder: Path) -> dict[str, Any]:
    """The content of `gate.json`. Without a `panel.json`, the records count as an exploratory panel."""
    if not folder.is_dir():
        raise InterventionError(f"{folder} is not a folder.")
    charter = read_charter(folder)
    entries, faults = read_records(folder, is_panel := charter is not None)
    if charter is None:
        entries = named_by_variant(entries)
        charter = _implied_charter(folder, entries, faults)
    cells, found = audit(charter, entries)
    faults += found
    missing = [str(position) for position in charter.grid.positions() if position not in cells]
    clauses = judge_clauses(Results(charter.grid, cells))
    departures = [fault for entry in cells.values() for fault in entry.departures]
    if charter.is_exploratory:
        departures += mixed_revisions(list(cells.values()), [])
    result = {
        "format_version": FORMAT_VERSION,
        "kind": charter.kind,
        "verdict": _verdict(charter, faults, missing, clauses),
        "grid": asdict(charter.grid),
        "records": len(cells),
        "missing": missing,
        "absent_methods": [method for method in PROTOCOL_GRID.methods if method not in charter.grid.methods],
        "other_panels": [] if is_panel else sorted(path.parent.name for path in folder.glob(f"*/{CHARTER}")),
        "faults": [fault._asdict() for fault in faults],
        "departures": dict(Counter(fault.detail for fault in departures)),
        "revisions": sorted({revision for entry in cells.values() for revision in entry.revisions}),
        "prerequisites": charter.prerequisites,
        "protocol_sha256": charter.protocol_sha256,
        "thresholds_sha256": charter.thresholds_sha256,
        "confidence": thresholds()["confidence"],
        "clauses": clauses,
        **summarise(charter.grid, cells),
    }
    return as_stored(result)


def write_gate(folder: Path) -> dict[str, Any]:
    write_json(folder / GATE, result := judge(folder))
    return result


def _verdict(charter: PanelManifest, faults: list[Fault], missing: list[str], clauses: list[dict[str, Any]]) -> str:
    if any(fault.kind != "missing" for fault in faults):
        return "fail"
    if missing or charter.kind == "frozen stage":
        return "incomplete"
    states = {clause["state"] for clause in clauses}
    if states != {"holds"}:
        return "fail" if "fails" in states else "incomplete"
    return "criteria met" if charter.is_exploratory else "pass"


def _implied_charter(folder: Path, entries: list[Entry], faults: list[Fault]) -> PanelManifest:
    if faults and not entries:
        raise InterventionError(f"{folder} holds no sound record: {faults[0].detail}")
    if not entries:
        raise InterventionError(f"{folder} holds no {RECORD.name}{_advice(folder)}.")
    settings = {entry.position.method: entry.settings for entry in entries}
    return PanelManifest("exploratory", Grid.around(entry.position for entry in entries), settings, None)


def _advice(folder: Path) -> str:
    if (folder / MANIFEST.name).exists() or any(folder.glob(f"*/{MANIFEST.name}")):
        return ": no run has ended yet"
    if results := [path for name in MARKS for path in sorted(folder.glob(f"*/{name}"))]:
        return f" of its own: name one of its folders, such as {results[0].parent}"
    if (logs := folder.absolute().parent).name == "sweeps":
        return f", only a sweep's logs: name {logs.parent}"
    return ""
