"""The whole comparison: the gates, then each seed's fits and scores, then controller.json."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch

from lightning_interventions.console import logger, quiet_lightning
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.identity import changes, keys_apart_from
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.provenance import source_revision, versions
from lightning_interventions.experiments.common.report_files import PAGE
from lightning_interventions.experiments.common.stored import Content, reading
from lightning_interventions.experiments.common.trainer import build_trainer
from lightning_interventions.experiments.controller.report.page import summary
from lightning_interventions.machine_repair.learned.controller import Controller
from lightning_interventions.machine_repair.learned.gates import MAX_PARAMETERS, GateResult, check_gates, require_passed
from lightning_interventions.machine_repair.learned.module import ControllerModule
from lightning_interventions.machine_repair.learned.scoring import score
from lightning_interventions.machine_repair.synthetic.cases import Case, Recipe, make_cases
from lightning_interventions.reproducibility.precision import strict_fp32
from lightning_interventions.reproducibility.streams import stream_seed
from lightning_interventions.strategy.devices.hardware import Hardware

from .baselines import baseline_scores
from .config import CasesConfig, ControllerConfig
from .memory import require_enough_memory
from .results import FIRST_RELEASE_FIT_FOLDERS, FIT, FIT_FOLDERS, OUTPUT, RESULTS, START

GRID = ("seed", "arms")  # a fit does not depend on which others there are


def compare_controllers(config: ControllerConfig) -> None:
    """Start or resume the comparison that `config` describes, and print its summary."""
    quiet_lightning()
    with OUTPUT.open_folder(config.folder(f"controller-width{config.width}")) as folder:
        folder.adopt(START, [FIT_FOLDERS])
        folder.adopt_files(folder.path.glob(FIRST_RELEASE_FIT_FOLDERS))
        if config.fresh:
            folder.set_aside(last=RESULTS.name)
        source = source_revision()
        if finished := folder.read_json(RESULTS):
            with reading(folder.path / RESULTS.name):
                folder.require_same(config.changes_since(finished["config"]))
            folder.require_same_source(_latest(finished)["source"], source, config.resume)
        else:
            folder.write_json(RESULTS, _start_or_resume(config, folder, source))
        print(f"{summary(folder.path)}\n\nReport    {OUTPUT.write_report(folder)}")


def _latest(stored: Content) -> Content:
    """The source, versions and device of the last start."""
    return [stored, *stored["resumes"]][-1]


def _start_or_resume(config: ControllerConfig, folder: OutputFolder, source: Content) -> Content:
    folder.require_free([PAGE, START.name, *(_fit_name(arm, seed) for arm in config.arms for seed in config.seeds)])
    if start := folder.read_json(START):
        folder.require_same(changes(*(keys_apart_from(each, GRID) for each in (start["config"], config.identity()))))
        folder.require_same_source(_latest(start)["source"], source, config.resume)
    with torch.device("meta"):
        parameters = sum(Controller(config.width, config.memory).receipt().values())
    if parameters > MAX_PARAMETERS:
        raise InterventionError(
            f"This controller has {parameters:,} parameters, and the gates allow {MAX_PARAMETERS:,}: "
            "lower width or memory."
        )
    hardware = config.hardware.claim()
    require_enough_memory(config, parameters, hardware.device.type == "cpu")
    logger.info(f"Device    {hardware}\nFolder    {folder.path}")
    with hardware.hide_gpus(own_process=True), strict_fp32(config.threads):
        return _compare(config, folder, hardware, start, source)


def _compare(
    config: ControllerConfig, folder: OutputFolder, hardware: Hardware, start: Content | None, source: Content
) -> Content:
    faults = make_cases(Recipe(faults=1, withheld=0), stream_seed(0, "evaluation", "deep"), config.gates.deep_faults)
    audited = make_cases(Recipe(faults=1), stream_seed(0, "evaluation", "audit"), config.gates.audited)
    controller = _new_controller(config, "full", 0)
    require_passed(gates := check_gates(controller, faults, audited))
    logger.info(f"All {len(gates)} mechanics gates pass.")

    now: Content = {"source": source, "versions": versions(), "device": str(hardware)}
    start = start or now | {"resumes": []}
    if any(_latest(start)[key] != now[key] for key in now):
        start["resumes"].append(now)
    folder.write_json(START, {"config": config.identity()} | start)
    return {
        "config": config.identity(),
        "protocol_violations": config.protocol_violations(),
        **{key: start[key] for key in (*now, "resumes")},
        "receipt": controller.receipt(),
        "gates": [{"claim": gate.claim, "passed": gate.passed} for gate in gates],
        "deep_faults": baseline_scores(faults),
        "results": [
            each for seed in config.seeds for each in _SeedRun(config, seed, gates, hardware, folder).results()
        ],
    }


def _fit_name(arm: str, seed: int) -> str:
    return f"fits/{arm}-seed{seed}"


def _new_controller(config: ControllerConfig, arm: str, seed: int) -> Controller:
    """Every arm of a seed starts from the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stream_seed(seed, "init"))
        return Controller(config.width, config.memory, config.cycles, arm)


def _cases(cases: CasesConfig, seed: int) -> list[Case]:
    return make_cases(Recipe(**cases.model_dump(exclude={"count"})), seed, cases.count)


@dataclass
class _SeedRun:
    """One seed: its own training and test machines, shared by all contenders."""

    config: ControllerConfig
    seed: int
    gates: list[GateResult]
    hardware: Hardware
    folder: OutputFolder

    def results(self) -> list[Content]:
        by_set = {name: baseline_scores(cases) for name, cases in self._test_cases.items()}
        baselines = [
            {"seed": self.seed, "contender": contender, "scores": {name: by_set[name][contender] for name in by_set}}
            for contender in by_set["unseen"]
        ]
        return [*baselines, *map(self._arm_result, self.config.arms)]

    @cached_property
    def _training_cases(self) -> list[Case]:
        return _cases(self.config.train, stream_seed(self.seed, "data"))

    @cached_property
    def _test_cases(self) -> dict[str, list[Case]]:
        sets = self.config.test_sets.items()
        return {name: _cases(cases, stream_seed(self.seed, "evaluation", name)) for name, cases in sets}

    def _arm_result(self, arm: str) -> Content:
        name = f"{_fit_name(arm, self.seed)}/{FIT.name}"
        options = self.config.identity() | {"seed": [self.seed], "arms": [arm]}
        stored = self.folder.read_json(FIT, name)
        stored = stored or self.folder.write_json(FIT, {"config": options, "result": self._fit(arm)}, name)
        self.folder.require_same(changes(stored["config"], options), f"another fit's result as {name}")
        exact = stored["result"]["scores"]["unseen"]["exact"]
        logger.info(f"Seed {self.seed}, {arm}: {exact:.1%} of unseen machines repaired exactly")
        return stored["result"]

    def _fit(self, arm: str) -> Content:
        config, device = self.config, self.hardware.device
        controller = _new_controller(config, arm, self.seed)
        module = ControllerModule(controller, self._training_cases, self.gates, config.batch_size, config.lr, self.seed)
        trainer = build_trainer(
            module,
            self.hardware,
            epochs=config.epochs,
            checkpoints=self.folder.reserve(_fit_name(arm, self.seed)),
            progress_bar=config.progress_bar,
            gradient_clip_val=config.clip_norm,
        )
        started = time.process_time()
        trainer.fit(module)
        seconds = time.process_time() - started
        controller.to(device)
        scores = {
            name: score(lambda draft, constraints: controller(draft, constraints).rows, cases, device)
            for name, cases in self._test_cases.items()
        }
        return {"seed": self.seed, "contender": arm, "scores": scores, "fit_cpu_seconds": seconds}
