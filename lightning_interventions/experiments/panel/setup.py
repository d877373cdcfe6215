"""Declares a new panel, or checks that a command goes on with the one in its folder."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config, changes, flatten
from lightning_interventions.experiments.common.own_folder import require_own, result_folder
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.experiments.train.config import TrainConfig
from lightning_interventions.experiments.train.formats import RECORD
from lightning_interventions.files import atomic_write

from .audit import audit
from .grid import FROZEN_GRID, Grid, Position
from .manifest import CHARTER, Kind, PanelManifest, read_charter
from .preflight import read_frozen, read_prerequisites, require_protocol
from .records import Entry, read_records, revision_name, settings_of


@dataclass(frozen=True)
class Options:
    """The panel's own keys. The others are a training run's."""

    exploratory: bool
    stage: str
    prerequisites: str | None
    frozen: str | None
    dry_run: bool

    @property
    def kind(self) -> Kind:
        return "exploratory" if self.exploratory else "frozen stage" if self.stage == "frozen" else "protocol"


@dataclass(frozen=True)
class Panel:
    folder: Path
    charter: PanelManifest
    files: dict[str, bytes]
    """To be stored with it when it starts."""
    reused: list[Entry]

    def ended(self) -> dict[Position, Entry]:
        """The cells that have a record. Refuses a folder whose records the gate would reject as not the panel's."""
        entries, faults = read_records(self.folder)
        known = {entry.record[RECORD.checksum_key] for entry in entries}
        cells, found = audit(
            self.charter, entries + [e for e in self.reused if e.record[RECORD.checksum_key] not in known]
        )
        for fault in (*faults, *found):
            if fault.kind != "not finite":  # a failure is kept, and the other cells go on
                raise InterventionError(f"The panel in {self.folder} cannot go on ({fault.kind}). {fault.detail}")
        return cells

    def store(self) -> None:
        for name, content in self.files.items():
            with atomic_write(self.folder / name) as file:
                file.write(content)
        cells, _ = audit(self.charter, read_records(self.folder)[0])
        seals = {str(position): entry.record[RECORD.checksum_key] for position, entry in cells.items()}
        stored = read_charter(self.folder) or self.charter
        replace(self.charter, seals=seals | stored.seals).write(self.folder)


def open_panel(options: Options, configs: list[Config]) -> Panel:
    """It writes nothing."""
    charter, first = _declare(options, configs), configs[0]
    location = TrainConfig.parse({key: first[key] for key in TrainConfig.model_fields}).data.location()
    keys = asdict(charter.grid) | charter.settings | location if charter.is_exploratory else None
    folder = result_folder(first, f"panel-{charter.kind.split()[0]}", keys)
    if earlier := read_charter(folder):
        _require_same(folder, earlier, charter, accepts_new_source=first["resume"])
        return Panel(folder, earlier, {}, [])
    require_own(folder, CHARTER)
    if charter.is_exploratory:
        return Panel(folder, charter, {}, [])
    if options.prerequisites is None:
        raise InterventionError(
            "The protocol starts only after two earlier gates: give prerequisites=FILE, "
            "a file with the lines `D4: passed` and `oral_B_R2: passed`."
        )
    declaration = Path(options.prerequisites).expanduser()
    charter = replace(charter, prerequisites=read_prerequisites(declaration))
    files = {"prerequisites.yaml": declaration.read_bytes()}
    if charter.kind == "frozen stage":
        return Panel(folder, charter, files, [])
    if options.frozen is None:
        raise InterventionError(
            "The protocol reuses ten frozen records: give frozen=FOLDER, or make them first with stage=frozen."
        )
    reused = read_frozen(origin := Path(options.frozen).expanduser(), charter.prerequisites)
    for entry in reused:
        files[f"frozen/{entry.position.method}-seed{entry.position.seed}/{RECORD.name}"] = (
            origin / entry.name
        ).read_bytes()
    return Panel(folder, charter, files, reused)


def _declare(options: Options, configs: list[Config]) -> PanelManifest:
    grid, settings = Grid.around(map(Position.of, configs)), {Position.of(c).method: settings_of(c) for c in configs}
    if len(configs) != len(grid.positions()) or len(set(map(Position.of, configs))) != len(configs):
        raise InterventionError("A panel has one cell for each method, depth and seed: give no other list or repeat.")
    for config in configs:
        if changed := changes(settings[Position.of(config).method], settings_of(config)):
            raise InterventionError(f"A method's cells may differ only in depth and seed, but {changed[0]}.")
    source = source_revision([])
    if not options.exploratory:
        require_protocol(configs, source)
    return PanelManifest(options.kind, FROZEN_GRID if options.kind == "frozen stage" else grid, settings, source)


def _require_same(folder: Path, earlier: PanelManifest, now: PanelManifest, accepts_new_source: bool) -> None:
    before, after = (dict(flatten({"kind": c.kind, "grid": str(c.grid)} | c.settings)) for c in (earlier, now))
    if changed := changes(before, after):
        raise InterventionError(f"{folder} holds another panel ({'; '.join(changed[:3])}): choose another out=.")
    assert earlier.source and now.source
    if now.is_exploratory:
        if earlier.source["sha256"] != now.source["sha256"] and not accepts_new_source:
            raise InterventionError(
                f"The source code has changed since the panel in {folder} began: add resume=true to go on all the same."
            )
    else:
        require_revision(earlier, now.source)


def require_revision(charter: PanelManifest, source: Config) -> None:
    if charter.source and source != charter.source:
        state = f"{revision_name(source)}{', dirty' if source['dirty'] else ''}"
        raise InterventionError(
            f"The panel began on {revision_name(charter.source)}, and this is {state}: go back to it."
        )
