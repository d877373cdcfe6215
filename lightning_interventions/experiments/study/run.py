"""A whole study, from its config to `study.json` and the report."""

import sys
from dataclasses import dataclass, field

import torch

from lightning_interventions.console import logger
from lightning_interventions.experiments.common.parallel import stop_workers
from lightning_interventions.memory import available_memory, require_memory
from lightning_interventions.strategy.devices.hardware import Hardware

from .candidate_queue import CandidateQueue
from .candidates import Candidate, baseline, listed, search_start
from .conclusions import conclusions
from .config import StudyConfig
from .results import OUTPUT, RESULTS, Record
from .runner import CandidateRunner
from .search import next_value
from .store import Store
from .survey import survey
from .tasks import Task

WORKER_BYTES = 400 * 2**20
"""What a process takes to import torch and Lightning."""
_MANIFEST_ONLY = ("keys", "first_step", "short_names", "checksum")


def study(config: StudyConfig, task: Task) -> Record:
    """Start or resume the study, and return what `study.json` holds."""
    hardware, cores = config.hardware.claim(), torch.get_num_threads()
    logger.info(f"Device    {hardware}\nFolder    {config.study_folder()}")
    needed = task.memory(hardware.device)
    require_memory(needed, "Each candidate of this study", "use a smaller model, batch_size or data set")
    threads = config.threads or task.max_threads or max(cores // (config.workers or 1), 1)
    found = survey(task, config, hardware) | {"threads": threads}
    with OUTPUT.open_folder(config.study_folder(), fresh=config.fresh) as folder:
        store = Store(folder, config, found)
        threads = store.manifest["threads"]
        workers = _workers(config, hardware, cores // threads, needed)
        progress_bar = config.progress_bar and workers == 1 and sys.stdout.isatty()
        queue = CandidateQueue(CandidateRunner(task, config, hardware, threads, progress_bar), store, workers)
        results = {key: value for key, value in store.manifest.items() if key not in _MANIFEST_ONLY}
        try:
            results |= _candidates(config, queue)
        finally:
            if workers > 1:
                stop_workers()
        results |= conclusions(results["candidates"], results["examples"]["held_out"], config)
        results = folder.write_json(RESULTS, results | {"config": config.stored()})
        OUTPUT.write_report(folder)
    return results


def _workers(config: StudyConfig, hardware: Hardware, by_cores: int, bytes_per_candidate: float) -> int:
    """No more than there are candidates that do not wait for each other, since an idle one would still load torch."""
    at_once = len(config.seeds) * max(config.candidates_per_seed, len(config.targets) * len(config.families))
    needed = bytes_per_candidate + WORKER_BYTES
    if config.workers is None:
        return 1 if hardware.gpus else max(min(at_once, by_cores, int(available_memory() / needed)), 1)
    if (workers := min(config.workers, at_once)) > 1:
        require_memory(workers * needed, f"A study with {workers} workers", "lower workers")
    return workers


@dataclass
class _Search:
    """Tunes one key of one family towards a target displacement."""

    seed: int
    family: str
    target: float
    key: str
    trials: list[Candidate] = field(default_factory=list)

    def displacements(self, queue: CandidateQueue) -> dict[float, float | None]:
        return {trial.setting[self.key]: queue.displacement(trial) for trial in self.trials}

    def add_trial(self, config: StudyConfig, queue: CandidateQueue) -> None:
        setting = search_start(config, self.family)
        if self.trials:
            setting[self.key] = next_value(self.key, self.displacements(queue), self.target, config.tolerance)
        if setting[self.key] is not None:
            self.trials.append(Candidate(self.seed, self.family, setting))

    def record(self, queue: CandidateQueue) -> Record:
        costs = [queue.records[trial]["cost"] for trial in self.trials]
        return {
            "seed": self.seed,
            "family": self.family,
            "target": self.target,
            "control": self.key,
            "trials": [{"value": value, "displacement": moved} for value, moved in self.displacements(queue).items()],
            "cost": {key: sum(cost[key] for cost in costs) for key in ("steps", "examples", "scoring_batches")},
        }


def _candidates(config: StudyConfig, queue: CandidateQueue) -> Record:
    queue.complete((baseline(config, seed) for seed in config.seeds), "baseline")
    planned = [each for seed in config.seeds for each in (baseline(config, seed), *listed(config, seed))]
    queue.complete(planned, "candidate")

    searches = [
        _Search(seed, family, target, config.search.key_of(family))
        for seed in config.seeds
        for target in (config.targets if config.search.trials else ())
        for family in config.families
    ]
    for number in range(1, config.search.trials + 1):
        for search in searches:
            search.add_trial(config, queue)
        queue.complete((trial for search in searches for trial in search.trials), f"search round {number}")

    origins = dict.fromkeys(planned, "listed")
    origins |= {trial: "search" for search in searches for trial in search.trials if trial not in origins}
    found: Record = {"candidates": [], "diverged": []}
    for each, origin in origins.items():
        record = dict(queue.records[each])
        names = {"name": queue.store.name(each), "label": each.label, "family": each.family, "seed": each.seed}
        where = {"setting": each.setting, "origin": origin}
        found["diverged" if record.pop("diverged") else "candidates"].append(names | where | record)
    return found | {"searches": [search.record(queue) for search in searches]}
