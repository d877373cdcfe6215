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

from . import candidates
from .candidate_queue import CandidateQueue
from .candidates import Candidate
from .conclusions import conclusions
from .config import check_study, study_folder
from .runner import CandidateRunner
from .search import next_value
from .store import FORMAT_VERSION, RESULTS, Store
from .tasks import GaussianTask, ImageTask, Task


def configured_study(config: Config) -> tuple[dict[str, Any], Path]:
    """The study on the model and the data that `config` names."""
    check_study(config)
    is_gaussian = config["data"]["name"] == "gaussians"
    return study(config, GaussianTask(config) if is_gaussian else ImageTask(config, build_data(config | {"seed": 0})))


def study(config: Config, task: Task) -> tuple[dict[str, Any], Path]:
    """Start or resume it, and return its results and its folder."""
    store, hardware, cores = Store(study_folder(config), config), build_hardware(config), torch.get_num_threads()
    logger.info(f"Device    {hardware}\nFolder    {store.path}")
    runner = CandidateRunner(task, config, hardware, store)
    survey = runner.survey()
    with ExitStack() as held:
        held.callback(lock_folder(store.path).release)
        threads = config["threads"] or task.threads or max(cores // (config["workers"] or 1), 1)
        facts = {"threads": threads, "hardware": hardware.record(), "versions": versions()}
        manifest = store.claim({"fingerprint": json_digest(survey.pop("prints"))} | survey | facts)
        workers = config["workers"] or (1 if hardware.gpus else max(cores // manifest["threads"], 1))
        workers = min(workers, candidates.most_at_once(config))  # an idle worker would still load torch
        shows_bar = config["progress_bar"] and workers == 1 and sys.stdout.isatty()
        queue = CandidateQueue(replace(runner, threads=manifest["threads"], shows_bar=shows_bar), workers)
        results = {key: value for key, value in manifest.items() if key != "keys"} | _candidates(config, queue)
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
    trials: list[Candidate] = field(default_factory=list)


def _candidates(config: Config, queue: CandidateQueue) -> dict[str, Any]:
    seeds = as_list(config["seed"])
    queue.complete((candidates.baseline(config, seed) for seed in seeds), "baseline")
    planned = [
        candidate
        for seed in seeds
        for candidate in (candidates.baseline(config, seed), *candidates.listed(config, seed))
    ]
    queue.complete(planned, "candidate")

    searches = [
        _Search(seed, family, target)
        for seed in seeds
        for target in (candidates.targets(config) if config["search"]["trials"] else ())
        for family in candidates.families(config)
    ]
    for number in range(1, config["search"]["trials"] + 1):
        for search in searches:
            if (trial := _next_trial(search, config, queue)) is not None:
                search.trials.append(trial)
        queue.complete((trial for search in searches for trial in search.trials), f"search round {number}")

    origins = dict.fromkeys(planned, "listed")
    origins |= {trial: "search" for search in searches for trial in search.trials if trial not in origins}
    found: dict[str, Any] = {"candidates": [], "diverged": []}
    for candidate, origin in origins.items():
        record = dict(queue.records[candidate])
        names = {"name": candidate.name, "label": candidate.label, "family": candidate.family, "seed": candidate.seed}
        where = {"setting": candidate.setting, "origin": origin}
        found["diverged" if record.pop("diverged") else "candidates"].append(names | where | record)
    return found | {"searches": [_search_record(search, config, queue) for search in searches]}


def _displacements(search: _Search, config: Config, queue: CandidateQueue) -> dict[float, float | None]:
    control, records = config["search"][search.family], queue.records
    return {t.setting[control]: records[t].get("budget", {}).get(config["match_on"]) for t in search.trials}


def _next_trial(search: _Search, config: Config, queue: CandidateQueue) -> Candidate | None:
    control, setting = config["search"][search.family], candidates.search_start(config, search.family)
    if search.trials:
        tried = _displacements(search, config, queue)
        setting[control] = next_value(control, tried, search.target, config["tolerance"])
    return None if setting[control] is None else Candidate(search.seed, search.family, setting)


def _search_record(search: _Search, config: Config, queue: CandidateQueue) -> dict[str, Any]:
    costs = [queue.records[trial]["cost"] for trial in search.trials]
    tried = _displacements(search, config, queue)
    return {
        "seed": search.seed,
        "family": search.family,
        "target": search.target,
        "control": config["search"][search.family],
        "trials": [{"value": value, "displacement": moved} for value, moved in tried.items()],
        "cost": {key: sum(cost[key] for cost in costs) for key in ("steps", "examples", "scoring_batches")},
    }
