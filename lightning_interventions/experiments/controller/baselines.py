"""The repairs that need no fit."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from lightning_interventions.machine_repair.learned.baselines import gradient_repair, lattice_search
from lightning_interventions.machine_repair.learned.constraints import Constraints
from lightning_interventions.machine_repair.learned.draft import Draft
from lightning_interventions.machine_repair.learned.scoring import Contender, score
from lightning_interventions.machine_repair.machine import Machine
from lightning_interventions.machine_repair.solver.proof import prove
from lightning_interventions.machine_repair.synthetic.cases import Case


def baseline_scores(cases: Sequence[Case]) -> dict[str, dict[str, float]]:
    contenders: dict[str, Contender] = {
        "solver": partial(_solved, {case.traces.digest(): case.declared for case in cases}.__getitem__),
        "search": lattice_search,
        "gradient": gradient_repair,
        "log_gradient": partial(gradient_repair, log=True),
    }
    return {name: score(contender, cases) for name, contender in contenders.items()}


def _solved(declarations: Callable[[str], Machine], draft: Draft, constraints: Constraints) -> torch.Tensor:
    """The repair tool. It certified the cases, so its score is the ceiling."""
    machines = list(map(declarations, constraints.digests))
    proofs = map(prove, machines, constraints.verified())
    return Draft.of([proof.machine.with_table(proof.agreed()) for proof in proofs]).rows
