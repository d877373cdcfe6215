"""The whole comparison: the gates, then each seed's fits and scores, then controller.json."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_interventions.console import logger
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.own_folder import is_finished, require_own, start_afresh
from lightning_interventions.experiments.common.provenance import source_revision, versions
from lightning_interventions.experiments.train.assembly import build_hardware
from lightning_interventions.files import json_digest, lock_folder, read_json, write_json
from lightning_interventions.machine_repair.learned.controller import Controller
from lightning_interventions.machine_repair.learned.gates import GateResult, check_gates, require_passed
from lightning_interventions.machine_repair.learned.module import ControllerModule
from lightning_interventions.machine_repair.learned.scoring import score
from lightning_interventions.machine_repair.synthetic.cases import Case, Recipe, make_cases
from lightning_interventions.reproducibility.precision import strict_fp32
from lightning_interventions.reproducibility.streams import stream_seed
from lightning_interventions.strategy.devices.hardware import Hardware
from lightning_interventions.strategy.strategies import InterventionStrategy

from .config import TEST_SETS, check_controller, controller_folder, departures, identity, seeds
from .contenders import unlearned_scores
from .page import FORMAT_VERSION, RESULTS

FITS = "fits"


def compare_controllers(config: Config) -> Path:
    """Start or resume the comparison that `config` describes, and return its folder."""
    check_controller(config)
    folder, keys = controller_folder(config), identity(config)
    require_own(folder, RESULTS)
    if not config["fresh"] and is_finished(folder, RESULTS, FORMAT_VERSION, keys):
        return folder
    hardware, source = build_hardware(config), source_revision(())
    logger.info(f"Device    {hardware}\nFolder    {folder}")
    with lock_folder(folder), strict_fp32(config["threads"]):
        if config["fresh"] and any((folder / name).exists() for name in (FITS, RESULTS)):
            start_afresh(folder, [FITS, RESULTS])
        faults = make_cases(
            Recipe(faults=1, withheld=0), stream_seed(0, "evaluation", "deep"), keys["gates.deep_faults"]
        )
        audited = make_cases(Recipe(faults=1), stream_seed(0, "evaluation", "audit"), keys["gates.audited"])
        controller = _new_controller(config, "full", 0)
        require_passed(gates := check_gates(controller, faults, audited))
        logger.info(f"All {len(gates)} mechanics gates pass.")
        # A fit is filed under all that it depends on, so a rerun finds its own fits and no others.
        code = json_digest([keys | {"seed": None, "arms": None}, source["sha256"], hardware.device.type])[:8]
        rounds = [_Round(config, seed, gates, hardware, folder / FITS / code) for seed in seeds(config)]
        results = {
            "format_version": FORMAT_VERSION,
            "config": keys,
            "protocol_violations": departures(config),
            "source": source,
            "versions": versions(),
            "device": str(hardware),
            "receipt": controller.receipt(),
            "gates": [gate._asdict() for gate in gates],
            "deep_faults": unlearned_scores(faults),
            "results": [result for each in rounds for result in each.results()],
        }
        write_json(folder / RESULTS, results)
    return folder


def _new_controller(config: Config, arm: str, seed: int) -> Controller:
    """Every arm of a seed starts from the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(stream_seed(seed, "init"))
        return Controller(config["width"], config["memory"], config["cycles"], arm)


@dataclass
class _Round:
    """One seed: its own training and test machines, shared by all contenders."""

    config: Config
    seed: int
    gates: list[GateResult]
    hardware: Hardware
    folder: Path

    def results(self) -> list[dict[str, Any]]:
        unlearned = {name: unlearned_scores(cases) for name, cases in self._tests.items()}
        found = [
            {"contender": contender, "scores": {name: scores[contender] for name, scores in unlearned.items()}}
            for contender in unlearned[TEST_SETS[0]]
        ]
        return [{"seed": self.seed} | each for each in (*found, *map(self._fitted, self.config["arms"]))]

    @cached_property
    def _training(self) -> list[Case]:
        return self._cases("train", stream_seed(self.seed, "data"))

    @cached_property
    def _tests(self) -> dict[str, list[Case]]:
        return {name: self._cases(name, stream_seed(self.seed, "evaluation", name)) for name in TEST_SETS}

    def _cases(self, name: str, seed: int) -> list[Case]:
        sizes = dict(self.config[name])
        count = sizes.pop("count")
        return make_cases(Recipe(**sizes), seed, count)

    def _fitted(self, arm: str) -> dict[str, Any]:
        config, folder = self.config, self.folder / f"{arm}-seed{self.seed}"
        if not (record := folder / "result.json").exists():
            controller = _new_controller(config, arm, self.seed)
            module = ControllerModule(
                controller, self._training, self.gates, config["batch_size"], config["lr"], self.seed
            )
            started = time.process_time()
            self._trainer(folder).fit(module)
            seconds, device = time.process_time() - started, self.hardware.device
            controller.to(device)
            scores = {
                name: score(lambda *shown: controller(*shown).rows, cases, device)
                for name, cases in self._tests.items()
            }
            result = {"contender": arm, "scores": scores, "fit_cpu_seconds": seconds}
            write_json(record, {"format_version": FORMAT_VERSION, "result": result})
        result = read_json(record, FORMAT_VERSION)["result"]
        logger.info(
            f"Seed {self.seed}, {arm}: {result['scores']['unseen']['exact']:.1%} of unseen machines repaired exactly"
        )
        return result

    def _trainer(self, folder: Path) -> Trainer:
        return Trainer(
            strategy=InterventionStrategy(self.hardware, folder=folder),
            accelerator=self.hardware.device.type,
            devices=1,
            plugins=[LightningEnvironment()],
            max_epochs=self.config["epochs"],
            gradient_clip_val=self.config["clip_norm"],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=self.config["progress_bar"],
            enable_model_summary=False,
        )
