"""The verdict on a folder of records."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_interventions.errors import EXIT_FAILED, InterventionError
from lightning_interventions.experiments.common.command import output_in
from lightning_interventions.experiments.common.stored import reading
from lightning_interventions.experiments.train import formats as run_formats

from .clauses import judge_clauses
from .faults import check_records, mixed_revisions
from .formats import GATE, MANIFEST
from .grid import PROTOCOL_GRID, Grid
from .groups import summarise
from .manifest import PanelManifest, read_manifest
from .measures import Results
from .records import Fault, RunRecord, read_records
from .thresholds import thresholds
from .variants import named_by_variant

# Only the protocol's own panel can exit with 0.
EXIT_STATUSES = {"pass": 0, "fail": EXIT_FAILED, "incomplete": 3, "criteria met": 4}


def judge(folder: Path) -> dict[str, Any]:
    """The content of `gate.json`. Without a `panel.json`, the records count as an exploratory panel."""
    if not folder.is_dir():
        raise InterventionError(f"{folder} is not a folder.")
    with reading(folder):
        return GATE.with_checksum(_judge(folder))


def _judge(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(folder)
    entries, faults = read_records(folder, is_panel := manifest is not None)
    if manifest is None:
        entries = named_by_variant(entries)
        manifest = _implied_manifest(folder, entries, faults)
    runs, found = check_records(manifest, entries)
    faults += found
    missing = [str(position) for position in manifest.grid.positions() if position not in runs]
    clauses = judge_clauses(Results(manifest.grid, runs))
    departures = [fault for entry in runs.values() for fault in entry.departures]
    if manifest.is_exploratory:
        departures += mixed_revisions(list(runs.values()), [])
    return {
        "kind": manifest.kind,
        "verdict": _verdict(manifest, faults, missing, clauses),
        "grid": asdict(manifest.grid),
        "records": len(runs),
        "missing": missing,
        "absent_methods": [method for method in PROTOCOL_GRID.methods if method not in manifest.grid.methods],
        "other_panels": [] if is_panel else sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST.name}")),
        "faults": [fault._asdict() for fault in faults],
        "departures": dict(Counter(fault.detail for fault in departures)),
        "revisions": sorted({revision for entry in runs.values() for revision in entry.revisions}),
        "prerequisites": manifest.prerequisites,
        "protocol_sha256": manifest.protocol_sha256,
        "thresholds_sha256": manifest.thresholds_sha256,
        "confidence": thresholds()["confidence"],
        "clauses": clauses,
        **summarise(manifest.grid, runs),
    }


def _verdict(manifest: PanelManifest, faults: list[Fault], missing: list[str], clauses: list[dict[str, Any]]) -> str:
    if any(fault.kind != "missing" for fault in faults):
        return "fail"
    if missing or manifest.kind == "frozen stage":
        return "incomplete"
    states = {clause["state"] for clause in clauses}
    if states != {"holds"}:
        return "fail" if "fails" in states else "incomplete"
    return "criteria met" if manifest.is_exploratory else "pass"


def _implied_manifest(folder: Path, entries: list[RunRecord], faults: list[Fault]) -> PanelManifest:
    if faults and not entries:
        raise InterventionError(f"{folder} holds no valid record: {faults[0].detail}")
    if not entries:
        raise InterventionError(f"{folder} holds no {run_formats.RECORD.name}{_advice(folder)}.")
    settings = {entry.position.method: entry.settings for entry in entries}
    return PanelManifest("exploratory", Grid.around(entry.position for entry in entries), settings, None)


def _advice(folder: Path) -> str:
    if any((place / run_formats.MANIFEST.name).exists() for place in (folder, *folder.glob("*/"))):
        return ": no run has ended yet"
    if other := next(filter(output_in, sorted(folder.glob("*/"))), None):
        return f" of its own: name one of its folders, such as {other}"
    if (logs := folder.absolute().parent).name == "sweeps":
        return f", only a sweep's logs: name {logs.parent}"
    return ""
