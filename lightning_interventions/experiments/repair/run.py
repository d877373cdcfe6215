"""A whole repair: read the two files, prove what they determine, and write the results."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from lightning_interventions.arguments import require_number
from lightning_interventions.console import counted
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.identity import folder_name
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.report_files import PAGE
from lightning_interventions.experiments.common.stored import Content, DamagedFileError
from lightning_interventions.experiments.repair.report.text import MAX_LISTED, listed, summary
from lightning_interventions.files import json_digest
from lightning_interventions.machine_repair.account import AccountBuilder
from lightning_interventions.machine_repair.files.json_document import Document
from lightning_interventions.machine_repair.files.machine_file import MachineFile
from lightning_interventions.machine_repair.files.trace_file import read_traces
from lightning_interventions.machine_repair.machine import UNKNOWN, Machine
from lightning_interventions.machine_repair.solver.proof import NoRepairError, prove
from lightning_interventions.machine_repair.traces import Traces
from lightning_interventions.memory import available_memory, require_memory

from .graph import as_dot
from .results import GRAPH, MACHINE, OUTPUT, RESULTS, as_lines

MIN_SECONDS_TO_EXPLAIN = 2.0
# Peak bytes, as measured: for each value of a row, and for each value of a null row, which may be a candidate.
BYTES_PER_EDIT, BYTES_PER_CANDIDATE = 30, 330
BYTES_PER_SYMBOL = 60  # of a trace, in the search
FilePath = str | PathLike[str]


@dataclass(frozen=True)
class Repair:
    """The result of `repair`. `machine` and `account` are the contents of machine.json and repair.json."""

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
    """Fill and correct the rows of a finite machine that traces determine, and leave the others null.

    Args:
        machine: The path of a JSON file of `transitions` and `observations`, or its content.
        traces: The path of a JSON Lines file, or its objects. Each has a `start`, `actions`, an `observer` and
            that observer's `answer`.
        out: The folder for the results.
        seconds: The limit on the search. A row that is not settled by then stays null.
        runs: Without `out`, the parent of a folder that is named after the inputs and `seconds`. With neither,
            nothing is written.

    Returns:
        The repaired `machine` in the input's form, the `account` of each row, the machine as an object that can
        `run` (`sealed`), and the `folder`. Printing it gives the command's summary.

    Example:
        >>> switch = {
        ...     "transitions": {"down": {"flip": None}, "up": {"flip": "down"}},
        ...     "observations": {"down": {"lamp": "dark"}, "up": {"lamp": "lit"}},
        ... }
        >>> log = [{"start": "down", "actions": ["flip"], "observer": "lamp", "answer": "lit"}]
        >>> repair(switch, log).machine["transitions"]["down"]
        {'flip': 'up'}
    """
    if (limit := require_number("seconds", seconds)) == 0:
        raise InterventionError("`seconds` must be a number above 0, not 0.")
    machine_document = Document.read(_path(machine)) if _is_path(machine) else Document.of("machine", [machine], 1)
    declared = MachineFile(machine_document)
    trace_document = Document.read(_path(traces)) if _is_path(traces) else Document.of("traces", traces)
    observed = read_traces(trace_document, declared)
    start = declared.machine()
    inputs = {
        "machine": {"name": _short_name(machine_document), "sha256": json_digest(declared.with_table(start.table))},
        "traces": {"name": _short_name(trace_document), "sha256": json_digest([observed.digest(), start.answers])},
    }
    needed = _memory_needed(start, observed)
    require_memory(needed, f"A repair of {len(start.states):,} states", "declare more of the rows, or use fewer traces")

    def solve() -> Repair:
        try:
            proof = prove(start, observed, limit, available_memory() - needed)
        except NoRepairError as conflict:
            raise InterventionError(_conflict_message(conflict, trace_document.name, len(start.states))) from None
        deadline = time.monotonic() + max(MIN_SECONDS_TO_EXPLAIN, limit / 4)
        account = {"inputs": inputs, "seconds": seconds if type(seconds) is int else limit}
        account = RESULTS.with_checksum(account | AccountBuilder(declared, proof, observed, deadline).build())
        return Repair(declared.with_table(agreed := proof.agreed()), account, start.with_table(agreed))

    if out is not None:
        path = _path(out)
    elif runs is not None:
        path = _path(runs) / folder_name(f"repair-{Path(machine_document.name).stem[:40]}", inputs | {"seconds": limit})
    else:
        return solve()
    _require_inputs_elsewhere(path, [_path(each) for each in (machine, traces) if _is_path(each)])
    with OUTPUT.open_folder(path) as folder:
        folder.require_free([PAGE])
        with suppress(DamagedFileError):  # a damaged result is set aside like any other, and a newer one is refused
            folder.read_json(RESULTS)
        result = solve()
        _write(result.machine, result.account, folder)
    return replace(result, folder=path)


def _memory_needed(machine: Machine, traces: Traces) -> int:
    """Without the SAT solver, which stops when it has used the rest."""
    sizes = machine.sizes.clip(max=len(machine.states) + 1)  # more answers than states are refused, with their lines
    edits, candidates = int(sizes.size * sizes.max()), int(sizes[machine.table.ravel() == UNKNOWN].sum())
    return BYTES_PER_EDIT * edits + BYTES_PER_CANDIDATE * candidates + BYTES_PER_SYMBOL * len(traces.symbols)


def _conflict_message(conflict: NoRepairError, file: str, states: int) -> str:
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


def _require_inputs_elsewhere(folder: Path, inputs: list[Path]) -> None:
    ours = {(folder / name).resolve() for name in (MACHINE, GRAPH, RESULTS.name, *OutputFolder(folder).own_files())}
    for path in inputs:
        if path.resolve() in ours:
            raise InterventionError(f"The results would replace the input {path}: choose another out=.")


def _write(machine: Content, account: Content, folder: OutputFolder) -> None:
    texts = {RESULTS.name: as_lines(account), MACHINE: as_lines(machine), GRAPH: as_dot(account)}
    contents = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    if any((folder.path / name).is_file() and (folder.path / name).read_bytes() != contents[name] for name in contents):
        folder.set_aside(last=RESULTS.name)
    for name, content in contents.items():
        folder.write(name, content)
    OUTPUT.write_report(folder)
