"""Prunes the network, then tries each family of intervention on what is left."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lightning_interventions.errors import InterventionError
from quantum_ext import Budget, Change, Network, adapt, challenge, modulate, noisy_success, prune, regrow

from .config import Control, StudyConfig
from .problem import Problem
from .results import BUDGETS, CandidateResult, Scores, StudyResult


class Candidate(NamedTuple):
    setting: str
    change: Change
    controls: Sequence[str] = ()


class Study:
    def __init__(self, problem: Problem, options: StudyConfig, seed: int) -> None:
        self.problem, self.options, self.seed, self.task = problem, options, seed, problem.task
        self.edges = edges = count_edges(problem.declared, options.kind)
        self.count = -(-edges // 4) if options.prune is None else options.prune
        if self.count > edges:
            raise InterventionError(f"study.prune is {self.count}, but the network has {edges} {options.kind}.")
        self.regrown = options.regrow or sorted({min(1, self.count), -(-self.count // 2), self.count} - {0})
        if max(self.regrown, default=0) > self.count:
            raise InterventionError(f"study.regrow has {max(self.regrown)}, but only {self.count} edges are pruned.")
        # An added sink is part of the task, so it comes after the pruning.
        self.pruning = prune(problem.declared, self.count, time=self.task.time, kind=options.kind)
        self.pruned = problem.add_sink(self.pruning.network)

    def results(self) -> StudyResult:
        intact = self.problem.network
        pruning = Change(self.pruned, Budget(intact, self.pruned, self.task.time), self.pruning.edges)
        candidates = [self._evaluate("pruned", Candidate(f"{self.count} of {self.edges}", pruning))]
        families = {"regrowth": self._regrowth, "noise": self._noise, "modulation": self._modulation}
        for family in tqdm(self.options.families, "Study", delay=2, disable=None, leave=False):
            candidates += [self._evaluate(family, candidate) for candidate in families[family]()]
        return {"intact": self._scores(intact), "candidates": candidates}

    def _regrowth(self) -> Iterator[Candidate]:
        for count in self.regrown:
            change = regrow(self.pruned, count, self.task, permitted=self.problem.network, kind=self.options.kind)
            yield Candidate(f"{count} of {self.count}", change)

    def _noise(self) -> Iterator[Candidate]:
        noise = self.options.noise
        controls = [self._control(name) for name in noise.controls]
        for limit in noise.limits:
            change = adapt(self.pruned, self.task, controls, noise.schedule, limit=limit)
            yield Candidate(f"limit {limit:g}", change, noise.controls)

    def _modulation(self) -> Iterator[Candidate]:
        for name in self.options.modulation.controls:
            for strength in self.options.modulation.strengths:
                change = modulate(self.pruned, self._control(name), strength, time=self.task.time)
                yield Candidate(f"{name} {strength:g}", change, [name])

    def _control(self, name: Control) -> Network:
        pruned, source, target = self.pruning.network, self.problem.source, self.problem.target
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

    def _evaluate(self, family: str, candidate: Candidate) -> CandidateResult:
        setting, change, controls = candidate
        budget, nodes = replace(change.budget, max_size=self.options.exact_up_to), self.problem.nodes
        is_directed = self.options.kind == "rates"
        return {
            "family": family,
            "setting": setting,
            "edges": [[nodes[j], nodes[i]] if is_directed else [nodes[i], nodes[j]] for i, j in change.edges],
            "strengths": dict(zip(controls, change.strengths, strict=True)),
            "budget": {name: getattr(budget, name) for name in BUDGETS},
            **self._scores(change.network),
        }

    def _scores(self, network: Network) -> Scores:
        challenged = challenge(network, time=self.task.time, seed=self.seed, **self.options.challenge.values())
        return {
            "success": self.task.success(network),
            "noisy": noisy_success(network, self.task, self.options.noise.schedule),
            "challenged": self.task.success(challenged.network),
        }


def count_edges(network: Network, kind: str) -> int:
    edges = network.rates if kind == "rates" else np.triu(network.mask * network.couplings)
    return int(np.count_nonzero(edges))
