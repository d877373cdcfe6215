"""Declares a new panel, or checks that a command goes on with the one in its folder."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.identity import Values, changes, flatten
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.experiments.train.formats import RECORD

from .config import PanelConfig
from .faults import check_records
from .grid import FROZEN_GRID, Grid, Position
from .manifest import PanelManifest, read_manifest
from .preflight import read_frozen, read_prerequisites, require_protocol
from .records import RunRecord, read_records, revision_name, settings_of


@dataclass(frozen=True)
class Panel:
    folder: Path
    manifest: PanelManifest
    files: dict[str, bytes]
    """To be stored with it when it starts."""
    reused: list[RunRecord]

    def ended(self) -> dict[Position, RunRecord]:
        """The runs that have a record. Refuses a folder whose records the gate would reject as not the panel's."""
        entries, faults = read_records(self.folder)
        known = {entry.record[RECORD.checksum_key] for entry in entries}
        entries += [entry for entry in self.reused if entry.record[RECORD.checksum_key] not in known]
        runs, found = check_records(self.manifest, entries)
        for fault in (*faults, *found):
            if fault.kind != "not finite":  # a failure is kept, and the other runs go on
                raise InterventionError(f"The panel in {self.folder} cannot go on ({fault.kind}). {fault.detail}")
        return runs

    def store(self, folder: OutputFolder) -> None:
        for name, content in self.files.items():
            if not ((file := folder.path / name).is_file() and file.read_bytes() == content):
                folder.write(name, content)
        runs, _ = check_records(self.manifest, read_records(self.folder)[0])
        found = {str(position): entry.record[RECORD.checksum_key] for position, entry in runs.items()}
        earlier = (read_manifest(self.folder) or self.manifest).checksums
        replace(self.manifest, checksums=found | {run: each for run, each in earlier.items() if each}).write(folder)


def open_panel(configs: list[PanelConfig]) -> Panel:
    """It writes nothing."""
    manifest, first = _declare(configs), configs[0]
    label = f"panel-{manifest.kind.split()[0]}"
    if manifest.is_exploratory:
        folder = first.folder(label, asdict(manifest.grid) | manifest.settings | first.data.location())
    else:
        folder = Path(first.out or Path(first.runs, label)).expanduser().absolute()
    if earlier := read_manifest(folder):
        _require_same(folder, earlier, manifest, accepts_new_source=first.resume)
        return Panel(folder, earlier, {}, [])
    if manifest.is_exploratory:
        return Panel(folder, manifest, {}, [])
    if first.prerequisites is None:
        raise InterventionError(
            "The protocol starts only after two earlier gates: give prerequisites=FILE, "
            "a file with the lines `D4: passed` and `oral_B_R2: passed`."
        )
    declaration = Path(first.prerequisites).expanduser()
    manifest = replace(manifest, prerequisites=read_prerequisites(declaration))
    files = {"prerequisites.yaml": declaration.read_bytes()}
    if manifest.kind == "frozen stage":
        return Panel(folder, manifest, files, [])
    if first.frozen is None:
        raise InterventionError(
            "The protocol reuses ten frozen records: give frozen=FOLDER, or make them first with stage=frozen."
        )
    reused = read_frozen(origin := Path(first.frozen).expanduser(), manifest.prerequisites)
    for entry in reused:
        copy = f"frozen/{entry.position.method}-seed{entry.position.seed}/{RECORD.name}"
        files[copy] = (origin / entry.name).read_bytes()
    return Panel(folder, manifest, files, reused)


def _declare(configs: list[PanelConfig]) -> PanelManifest:
    first, each_run = configs[0], {Position.of_config(config): settings_of(config.identity()) for config in configs}
    grid, settings = Grid.around(each_run), {position.method: keys for position, keys in each_run.items()}
    if not len(configs) == len(each_run) == len(grid.positions()):
        raise InterventionError("A panel has one run for each method, depth and seed: give no other list or repeat.")
    for position, keys in each_run.items():
        if changed := changes(settings[position.method], keys):
            raise InterventionError(f"A method's runs may differ only in depth and seed, but {changed[0]}.")
    source = source_revision()
    if not first.exploratory:
        require_protocol(configs, source)
    return PanelManifest(first.kind, FROZEN_GRID if first.kind == "frozen stage" else grid, settings, source)


def _require_same(folder: Path, earlier: PanelManifest, now: PanelManifest, accepts_new_source: bool) -> None:
    before, after = (dict(flatten({"kind": m.kind, "grid": str(m.grid)} | m.settings)) for m in (earlier, now))
    if changed := changes(before, after):
        raise InterventionError(f"{folder} holds another panel ({'; '.join(changed[:3])}): choose another out=.")
    assert earlier.source and now.source
    if not now.is_exploratory:
        require_revision(earlier, now.source)
    elif earlier.source["sha256"] != now.source["sha256"] and not accepts_new_source:
        raise InterventionError(
            f"The source code has changed since the panel in {folder} began: add resume=true to go on all the same."
        )


def require_revision(manifest: PanelManifest, source: Values) -> None:
    if manifest.source and source != manifest.source:
        state = f"{revision_name(source)}{', dirty' if source['dirty'] else ''}"
        raise InterventionError(
            f"The panel began on {revision_name(manifest.source)}, and this is {state}: go back to it."
        )
