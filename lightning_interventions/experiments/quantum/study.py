"""Prunes the network, then tries each family of intervention on what is left."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.quantum.report.text import BUDGETS
from quantum_ext import Budget, Change, Network, adapt, challenge, modulate, noisy_success, prune, regrow

from .subject import Subject

Trial = tuple[str, Change, list[str]]
"""A setting, its change, and the names of its controls."""


class Study:
    def __init__(self, subject: Subject, keys: Config, seed: int) -> None:
        self.subject, self.keys, self.seed, self.task = subject, keys, seed, subject.task
        self.edges = edges = edge_counts(subject.declared)[keys["kind"]]
        self.count = -(-edges // 4) if keys["prune"] is None else keys["prune"]
        if self.count > edges:
            raise InterventionError(f"study.prune is {self.count}, but the network has {edges} {keys['kind']}.")
        self.regrown = keys["regrow"] or sorted({min(1, self.count), -(-self.count // 2), self.count} - {0})
        if max(self.regrown, default=0) > self.count:
            raise InterventionError(f"study.regrow has {max(self.regrown)}, but only {self.count} edges are pruned.")
        # The sink is part of the task, so it is added after the pruning.
        self.pruning = prune(subject.declared, self.count, time=self.task.time, kind=keys["kind"])
        self.pruned = subject.drained(self.pruning.network)

    def results(self) -> dict[str, Any]:
        intact = self.subject.network
        pruning = Change(self.pruned, Budget(intact, self.pruned, self.task.time), self.pruning.edges)
        candidates = [self._candidate("pruned", f"{self.count} of {self.edges}", pruning, [])]
        families = {"regrowth": self._regrowth, "noise": self._noise, "modulation": self._modulation}
        for family in tqdm(self.keys["families"], "Study", delay=2, disable=None, leave=False):
            candidates += [self._candidate(family, *each) for each in families[family]()]
        return {"intact": self._scores(intact), "candidates": candidates}

    def _regrowth(self) -> Iterator[Trial]:
        for count in self.regrown:
            change = regrow(self.pruned, count, self.task, permitted=self.subject.network, kind=self.keys["kind"])
            yield f"{count} of {self.count}", change, []

    def _noise(self) -> Iterator[Trial]:
        keys = self.keys["noise"]
        controls = [self._control(name) for name in keys["controls"]]
        for limit in keys["limits"]:
            change = adapt(self.pruned, self.task, controls, keys["schedule"], limit=limit)
            yield f"limit {limit:g}", change, keys["controls"]

    def _modulation(self) -> Iterator[Trial]:
        keys = self.keys["modulation"]
        for name in keys["controls"]:
            for strength in keys["strengths"]:
                change = modulate(self.pruned, self._control(name), strength, time=self.task.time)
                yield f"{name} {strength:g}", change, [name]

    def _control(self, name: str) -> Network:
        pruned, source, target = self.pruning.network, self.subject.source, self.subject.target
        link = np.zeros_like(pruned.couplings)
        link[source, target] = link[target, source] = source != target
        arrays = {
            "link": ("couplings", link),
            "couplings": ("couplings", pruned.mask * pruned.couplings),
            "rates": ("rates", pruned.rates),
            "dephasing": ("dephasing", np.ones(pruned.size)),
            "detuning": ("energies", np.arange(pruned.size) == target),
        }
        argument, array = arrays[name]
        padded: dict[str, Any] = {argument: np.pad(array, (0, self.pruned.size - pruned.size))}
        return Network(**padded)

    def _candidate(self, family: str, setting: str, change: Change, controls: list[str]) -> dict[str, Any]:
        budget, nodes = replace(change.budget, max_size=self.keys["exact_up_to"]), self.subject.nodes
        is_directed = self.keys["kind"] == "rates"
        return {
            "family": family,
            "setting": setting,
            "edges": [(nodes[j], nodes[i]) if is_directed else (nodes[i], nodes[j]) for i, j in change.edges],
            "strengths": dict(zip(controls, change.strengths, strict=True)),
            "budget": {name: getattr(budget, name) for name in BUDGETS},
            **self._scores(change.network),
        }

    def _scores(self, network: Network) -> dict[str, float]:
        challenged = challenge(network, time=self.task.time, seed=self.seed, **self.keys["challenge"]).network
        return {
            "success": self.task.success(network),
            "noisy": noisy_success(network, self.task, self.keys["noise"]["schedule"]),
            "challenged": self.task.success(challenged),
        }


def edge_counts(network: Network) -> dict[str, int]:
    couplings = np.count_nonzero(network.mask * network.couplings) // 2
    return {"couplings": int(couplings), "rates": int(np.count_nonzero(network.rates))}
