"""A whole study, from its config to `study.json` and the report."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lightning_interventions.console import logger
from lightning_interventions.experiments.common.checks import Config, as_list
from lightning_interventions.experiments.common.provenance import versions
from lightning_interventions.experiments.train.assembly import build_data, build_hardware
from lightning_interventions.files import as_stored, json_digest, lock_folder, write_json
from lightning_interventions.report.folder import write_report

from . import branches
from .branches import Branch
from .conclusions import conclusions
from .config import check_study, study_folder
from .laboratory import Laboratory
from .schedule import Schedule
from .search import next_value
from .store import FORMAT_VERSION, RESULTS, Store
from .subjects import Gaussians, Images, Subject


def configured_study(config: Config) -> tuple[dict[str, Any], Path]:
    """The study on the model and the data that `config` names."""
    check_study(config)
    is_gaussian = config["data"]["name"] == "gaussians"
    return study(config, Gaussians(config) if is_gaussian else Images(config, build_data(config | {"seed": 0})))


def study(config: Config, subject: Subject) -> tuple[dict[str, Any], Path]:
    """Start or resume it, and return its results and its folder."""
    store, hardware, cores = Store(study_folder(config), config), build_hardware(config), torch.get_num_threads()
    logger.info(f"Device    {hardware}\nFolder    {store.path}")
    laboratory = Laboratory(subject, config, hardware, store)
    survey = laboratory.survey()
    with ExitStack() as held:
        held.callback(lock_folder(store.path).release)
        threads = config["threads"] or subject.threads or max(cores // (config["workers"] or 1), 1)
        facts = {"threads": threads, "hardware": hardware.record(), "versions": versions()}
        manifest = store.claim({"fingerprint": json_digest(survey.pop("prints"))} | survey | facts)
        workers = config["workers"] or (1 if hardware.gpus else max(cores // manifest["threads"], 1))
        workers = min(workers, branches.most_at_once(config))  # an idle worker would still load torch
        shows_bar = config["progress_bar"] and workers == 1 and sys.stdout.isatty()
        schedule = Schedule(replace(laboratory, threads=manifest["threads"], shows_bar=shows_bar), workers)
        results = {key: value for key, value in manifest.items() if key != "keys"} | _candidates(config, schedule)
        results |= conclusions(results["candidates"], manifest["examples"]["held_out"], config)
        results = as_stored(results | {"format_version": FORMAT_VERSION, "config": config})
        write_json(store.path / RESULTS, results)
        write_report(store.path)
    return results, store.path


@dataclass
class _Search:
    seed: int
    family: str
    target: float
    trials: list[Branch] = field(default_factory=list)


def _candidates(config: Config, schedule: Schedule) -> dict[str, Any]:
    seeds = as_list(config["seed"])
    schedule.complete((branches.baseline(config, seed) for seed in seeds), "baseline")
    planned = [branch for seed in seeds for branch in (branches.baseline(config, seed), *branches.listed(config, seed))]
    schedule.complete(planned, "candidate")

    searches = [
        _Search(seed, family, target)
        for seed in seeds
        for target in (branches.targets(config) if config["search"]["trials"] else ())
        for family in branches.families(config)
    ]
    for number in range(1, config["search"]["trials"] + 1):
        for search in searches:
            if (trial := _next_trial(search, config, schedule)) is not None:
                search.trials.append(trial)
        schedule.complete((trial for search in searches for trial in search.trials), f"search round {number}")

    origins = dict.fromkeys(planned, "listed")
    origins |= {trial: "search" for search in searches for trial in search.trials if trial not in origins}
    found: dict[str, Any] = {"candidates": [], "diverged": []}
    for branch, origin in origins.items():
        record = dict(schedule.records[branch])
        names = {"name": branch.name, "label": branch.label, "family": branch.family, "seed": branch.seed}
        where = {"setting": branch.setting, "origin": origin}
        found["diverged" if record.pop("diverged") else "candidates"].append(names | where | record)
    return found | {"searches": [_search_record(search, config, schedule) for search in searches]}


def _displacements(search: _Search, config: Config, schedule: Schedule) -> dict[float, float | None]:
    control, records = config["search"][search.family], schedule.records
    return {t.setting[control]: records[t].get("budget", {}).get(config["match_on"]) for t in search.trials}


def _next_trial(search: _Search, config: Config, schedule: Schedule) -> Branch | None:
    control, setting = config["search"][search.family], branches.search_start(config, search.family)
    if search.trials:
        tried = _displacements(search, config, schedule)
        setting[control] = next_value(control, tried, search.target, config["tolerance"])
    return None if setting[control] is None else Branch(search.seed, search.family, setting)


def _search_record(search: _Search, config: Config, schedule: Schedule) -> dict[str, Any]:
    costs = [schedule.records[trial]["cost"] for trial in search.trials]
    tried = _displacements(search, config, schedule)
    return {
        "seed": search.seed,
        "family": search.family,
        "target": search.target,
        "control": config["search"][search.family],
        "trials": [{"value": value, "displacement": moved} for value, moved in tried.items()],
        "cost": {key: sum(cost[key] for cost in costs) for key in ("steps", "examples", "scoring_batches")},
    }
