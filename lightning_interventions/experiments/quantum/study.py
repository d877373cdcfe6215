"""Prunes the network, then tries each family of intervention on what is left."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from lightning_interventions.errors import InterventionError
from quantum_ext import Budget, Change, Network, adapt, challenge, modulate, noisy_success, prune, regrow
from quantum_ext.distances.bounds import Difference
from quantum_ext.interventions.changes import controlled, partly_regrown

from .config import Control, StudyConfig
from .matching import amount_for
from .problem import Problem
from .results import BUDGETS, BudgetName, CandidateResult, MatchedChange, MatchedResult, Scores, StudyResult


class Candidate(NamedTuple):
    setting: str
    change: Change
    controls: Sequence[str] = ()


class Scalable(NamedTuple):
    """An intervention that takes any amount up to `most`. `strengths` are its controls' at an amount of 1."""

    setting: str
    network: Callable[[float], Network]
    most: float
    strengths: dict[str, float] | None = None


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
        # An added sink and the loss are part of the task, so they come after the pruning.
        self.pruning = prune(problem.declared, self.count, time=self.task.time, kind=options.kind)
        self.pruned = problem.add_drains(self.pruning.network)
        # One measure for all, since an exact distance and a bound do not compare.
        self.measure: BudgetName = "exact" if self.pruned.size <= options.exact_up_to else "component"

    def results(self) -> StudyResult:
        intact = self.problem.network
        pruning = Change(self.pruned, Budget(intact, self.pruned, self.task.time), self.pruning.edges)
        candidates = [self._evaluate("pruned", Candidate(f"{self.count} of {self.edges}", pruning))]
        # The control takes the same way as the rest, so it shows what the procedure alone does to the scores.
        unchanged = Scalable("no change", lambda _: self._modulated({"dephasing": 0.0}), 0)
        matched: list[MatchedResult] = [
            {"family": "control", "setting": unchanged.setting, "budget": 0.0, "change": self._at(unchanged, 0)}
        ]
        families = {"regrowth": self._regrowth, "noise": self._noise, "modulation": self._modulation}
        for family in tqdm(self.options.families, "Study", delay=2, disable=None, leave=False):
            for each in families[family]():
                if isinstance(each, Candidate):
                    candidates.append(self._evaluate(family, each))
                else:
                    matched += [self._match(family, each, budget) for budget in self.options.budgets]
        matched.sort(key=lambda each: each["budget"])
        return {
            "intact": self._scores(intact),
            "candidates": candidates,
            "matched": {"measure": self.measure, "candidates": matched},
        }

    def _regrowth(self) -> Iterator[Candidate | Scalable]:
        intact, kind = self.problem.network, self.options.kind
        if not self.count:
            return
        ranked = regrow(self.pruned, self.count, self.task, permitted=intact, kind=kind)
        regrown = partial(partly_regrown, self.pruned, intact, ranked, kind=kind)
        for count in self.regrown:
            change = Change(
                network := regrown(count), Budget(self.pruned, network, self.task.time), ranked.edges[:count]
            )
            yield Candidate(f"{count} of {self.count}", change)
        yield Scalable("best edges first", regrown, self.count)

    def _noise(self) -> Iterator[Candidate | Scalable]:
        noise = self.options.noise
        controls = [self._control(name) for name in noise.controls]
        changes = [adapt(self.pruned, self.task, controls, noise.schedule, limit=limit) for limit in noise.limits]
        for limit, change in zip(noise.limits, changes, strict=True):
            yield Candidate(f"limit {limit:g}", change, noise.controls)
        limit, change = min(zip(noise.limits, changes, strict=True), key=lambda pair: pair[0])
        yield self._scalable(f"as tuned to limit {limit:g}", dict(zip(noise.controls, change.strengths, strict=True)))

    def _modulation(self) -> Iterator[Candidate | Scalable]:
        strengths = self.options.modulation.strengths
        for name in self.options.modulation.controls:
            for strength in strengths:
                change = modulate(self.pruned, self._control(name), strength, time=self.task.time)
                yield Candidate(f"{name} {strength:g}", change, [name])
            for sign in sorted({float(np.sign(strength)) for strength in strengths} - {0}):
                yield self._scalable(name if sign > 0 else f"negative {name}", {name: sign})

    def _scalable(self, setting: str, strengths: dict[str, float]) -> Scalable:
        def scaled(amount: float) -> Network:
            return self._modulated({name: amount * strength for name, strength in strengths.items()})

        return Scalable(setting, scaled, math.inf, strengths)

    def _modulated(self, strengths: dict[Any, float]) -> Network:
        return controlled(self.pruned, map(self._control, strengths), strengths.values())

    def _spent(self, network: Network) -> float:
        return getattr(Budget(self.pruned, network, self.task.time), self.measure)

    def _match(self, family: str, scalable: Scalable, budget: float) -> MatchedResult:
        # The component bound is proportional to a small amount, and no budget is larger, so the search starts there.
        rate = Difference.between(self.pruned, scalable.network(1)).component_sum(tight=True) * self.task.time
        amount = None
        if rate:
            amount = amount_for(budget, lambda each: self._spent(scalable.network(each)), budget / rate, scalable.most)
        change = None if amount is None else self._at(scalable, amount)
        return {"family": family, "setting": scalable.setting, "budget": budget, "change": change}

    def _at(self, scalable: Scalable, amount: float) -> MatchedChange:
        network = scalable.network(amount)
        return {
            "spent": self._spent(network),
            "regrown": 0.0 if scalable.strengths else float(amount),
            "strengths": {name: amount * strength for name, strength in (scalable.strengths or {}).items()},
            **self._scores(network),
        }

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
