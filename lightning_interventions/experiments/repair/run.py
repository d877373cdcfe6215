"""A whole repair: read the two files, prove what they determine, and write the results."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from lightning_interventions.console import counted
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import POSITIVE, check_keys, folder_name
from lightning_interventions.experiments.common.own_folder import REPORT, require_own, start_afresh
from lightning_interventions.experiments.repair.report.graph import as_dot
from lightning_interventions.experiments.repair.report.text import FORMAT_VERSION, MAX_LISTED, RESULTS, listed, summary
from lightning_interventions.files import atomic_write, json_digest, lock_folder, read_json, require_writable
from lightning_interventions.machine_repair.account import AccountBuilder
from lightning_interventions.machine_repair.files.json_document import Document
from lightning_interventions.machine_repair.files.machine_file import MachineFile
from lightning_interventions.machine_repair.files.trace_file import read_traces
from lightning_interventions.machine_repair.machine import Machine
from lightning_interventions.machine_repair.solver.proof import NoRepairError, prove
from lightning_interventions.report.folder import write_report

MACHINE, GRAPH = "machine.json", "machine.dot"
WRITTEN = (MACHINE, GRAPH, RESULTS, *REPORT)
MIN_SECONDS_TO_EXPLAIN = 2.0
FilePath = str | PathLike[str]


@dataclass(frozen=True)
class Repair:
    """`machine` and `account` are the contents of machine.json and repair.json."""

    machine: dict[str, Any] = field(repr=False)
    account: dict[str, Any] = field(repr=False)
    sealed: Machine = field(repr=False)
    folder: Path | None = None

    def __str__(self) -> str:
        return summary(self.account)


def repair(
    machine: FilePath | Mapping[str, Any],
    traces: FilePath | Iterable[Mapping[str, Any]],
    out: FilePath | None = None,
    *,
    seconds: float = 60,
    runs: FilePath | None = None,
) -> Repair:
    """Fill and correct the rows of `machine` that `traces` determine, and leave the others null.

    Each input is a file's path or its content. Files are written to `out`, or to a folder in `runs` that is named
    after the inputs and `seconds`, which limits the search. With neither, nothing is written.
    """
    check_keys({"seconds": seconds}, {"seconds": POSITIVE})
    machine_document = Document.read(_path(machine)) if _is_path(machine) else Document.of("machine", [machine], 1)
    declared = MachineFile(machine_document)
    trace_document = Document.read(_path(traces)) if _is_path(traces) else Document.of("traces", traces)
    observed = read_traces(trace_document, declared)
    start = declared.machine()
    inputs = {
        "machine": {"name": _short_name(machine_document), "sha256": json_digest(declared.with_table(start.table))},
        "traces": {"name": _short_name(trace_document), "sha256": json_digest([observed.digest(), start.answers])},
    }
    folder = None if out is None else _path(out)
    if folder is None and runs is not None:
        label = f"repair-{Path(machine_document.name).stem[:40]}"
        folder = _path(runs) / folder_name(label, inputs | {"seconds": float(seconds)})
    if folder is not None:
        _require_free(folder, [_path(each) for each in (machine, traces) if _is_path(each)])

    try:
        proof = prove(start, observed, seconds)
    except NoRepairError as conflict:
        raise InterventionError(_explained(conflict, trace_document.name, len(start.states))) from None
    deadline = time.monotonic() + max(MIN_SECONDS_TO_EXPLAIN, seconds / 4)
    account = {"format_version": FORMAT_VERSION, "inputs": inputs, "seconds": seconds}
    account |= AccountBuilder(declared, proof, observed, deadline).build()
    result = Repair(declared.with_table(agreed := proof.agreed()), account, start.with_table(agreed))
    if folder is None:
        return result
    _write(result, folder)
    return replace(result, folder=folder)


def _explained(conflict: NoRepairError, file: str, states: int) -> str:
    fits, cause = f"machine of {counted(states, 'state')} fits", "a trace is wrong, or the machine lacks a state"
    if len(conflict.lines) > MAX_LISTED >= len(conflict.suspects) > 0:
        return f"{file}, line {listed(conflict.suspects)}: no {fits} every trace, but one fits all the others; {cause}."
    return f"{file}, lines {listed(conflict.lines)}: no {fits} these traces together; {cause}."


def _is_path(source: object) -> bool:
    return isinstance(source, str | PathLike)


def _path(source: Any) -> Path:
    return Path(source).expanduser()


def _short_name(document: Document) -> str:
    return Path(document.name).name.encode(errors="replace").decode()


def _require_free(folder: Path, inputs: list[Path]) -> None:
    for path in inputs:
        if any(path.resolve().is_relative_to((folder / name).resolve()) for name in WRITTEN):
            raise InterventionError(f"The results would replace the input {path}: choose another out=.")
    require_own(folder, RESULTS, (MACHINE, GRAPH))
    if (folder / RESULTS).exists():
        read_json(folder / RESULTS, FORMAT_VERSION)
    require_writable(folder)


def _write(result: Repair, folder: Path) -> None:
    texts = {RESULTS: _as_lines(result.account), MACHINE: _as_lines(result.machine), GRAPH: as_dot(result.account)}
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    with lock_folder(folder):
        if any((folder / name).exists() and (folder / name).read_bytes() != contents[name] for name in contents):
            start_afresh(folder, (MACHINE, GRAPH, RESULTS))
        for name, content in contents.items():
            with atomic_write(folder / name) as file:
                file.write(content)
        write_report(folder)


def _as_lines(content: dict[str, Any]) -> str:
    """JSON with a line for each state or row, so that two results can be compared with diff."""
    text = json.JSONEncoder(ensure_ascii=False).encode
    members = []
    for key, value in content.items():
        if value and isinstance(value, dict):
            body = "{\n" + ",\n".join(f"    {text(name)}: {text(item)}" for name, item in value.items()) + "\n  }"
        elif value and isinstance(value, list) and not isinstance(value[0], int):
            body = "[\n" + ",\n".join(f"    {text(item)}" for item in value) + "\n  ]"
        else:
            body = text(value)
        members.append(f"  {text(key)}: {body}")
    return "{\n" + ",\n".join(members) + "\n}\n"
