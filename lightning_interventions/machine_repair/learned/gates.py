"""What must hold of the mechanics before any controller is fitted."""

import inspect
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from lightning_interventions.errors import InterventionError
from lightning_interventions.machine_repair.cases import Case
from lightning_interventions.machine_repair.choices import ARMS
from lightning_interventions.reproducibility.streams import stream

from .arms import features
from .baselines import lattice_search
from .constraints import Constraints
from .controller import Controller, Outcome
from .draft import Draft
from .leaks import Scene, audit
from .recoding import Recoding
from .scoring import evidence, score
from .sealing import likeliest, seal

PARAMETER_LIMIT = 10_498_715
PROBED_CASES = 3


class Gate(NamedTuple):
    claim: str
    passed: bool


def check_gates(controller: Controller, deep_faults: Sequence[Case], audited: Sequence[Case]) -> list[Gate]:
    """Judge copies of `controller`, one for each arm. Each of `deep_faults` has one fault."""
    cases = audited[:PROBED_CASES]
    copies = {arm: deepcopy(controller).double().cpu() for arm in ARMS}
    for arm, copy in copies.items():
        copy.arm = arm
    size, recovered = sum(controller.receipt().values()), score(lattice_search, deep_faults)["exact"]
    claims = {
        f"The receipt, {size:,} parameters, is within the limit of {PARAMETER_LIMIT:,}": size <= PARAMETER_LIMIT,
        "The controller takes a draft and constraints, and refuses other evidence": _is_closed(copies["full"], cases),
        **dict(_passes(list(copies.values()), cases)),
        "Recodings commute with every cycle, the result, the gradients and the hard machine": all(
            _commutes(copy, cases) for arm, copy in copies.items() if arm != "shuffled"
        ),
        "Shuffling keeps the shapes, the work and each row's consequences, and moves them": _is_matched(copies, cases),
        "One-step features depend on traces of one action, and on no longer one": _is_myopic(cases),
        "A sealed machine is unchanged when its source is poisoned": _is_sealed(copies["full"], cases),
        f"The non-learned search recovers all {len(deep_faults)} deep faults": recovered == 1,
        "The leak audit passes the features of every arm": all(
            audit(partial(shown_to, arm), audited).passed for arm in ARMS
        ),
    }
    return [Gate(claim, bool(passed)) for claim, passed in claims.items()]


def require_passed(gates: Sequence[Gate]) -> None:
    if failed := [gate.claim for gate in gates if not gate.passed] if gates else ["The gates have been checked"]:
        raise InterventionError(f"No controller is fitted until the mechanics gates pass. Not so: {'; '.join(failed)}.")


def shown_to(arm: str, scene: Scene) -> Tensor:
    """Everything that the controller of `arm` reads for each candidate."""
    candidates, rows = features(scene.draft, scene.constraints, arm)
    return torch.cat([candidates, rows[..., None, :].expand(*candidates.shape[:-1], -1)], -1)


def _is_closed(controller: Controller, cases: Sequence[Case]) -> bool:
    draft, _ = evidence(cases, torch.float64)
    try:
        controller(draft, draft.rows)
    except InterventionError:
        return list(inspect.signature(controller.forward).parameters) == ["draft", "constraints"]
    return False


def _gradients(controller: Controller, outcome: Outcome, weights: Tensor) -> Tensor:
    parts = torch.autograd.grad((outcome.rows * weights).sum(), [*controller.parameters()], materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def _noise(like: Tensor, name: str) -> Tensor:
    return torch.rand(like.shape, generator=stream(0, "evaluation", name), dtype=torch.float64)


def _passes(controllers: list[Controller], cases: Sequence[Case]) -> Iterator[tuple[str, bool]]:
    draft, constraints = evidence(cases, torch.float64)
    outcomes = [controller(draft, constraints) for controller in controllers]
    gradients = torch.stack(
        [_gradients(*pair, _noise(draft.rows, "loss")) for pair in zip(controllers, outcomes, strict=True)]
    )
    rows = torch.cat([torch.cat([outcome.cycles, outcome.rows[None]]) for outcome in outcomes])
    is_finite = rows.isfinite().all() and gradients.isfinite().all()
    yield (
        "The forward pass is finite, and the backward pass finite and not zero",
        bool(is_finite and gradients.any(1).all()),
    )
    yield "Every row stays a distribution", bool((rows >= 0).all() and (rows.sum(-1) - 1).abs().max() < 1e-12)
    yield "Unsupported cells stay exactly zero", not rows[:, ~draft.support].any()


def _commutes(controller: Controller, cases: Sequence[Case]) -> bool:
    draft, constraints = evidence(cases, torch.float64)
    draft = replace(draft, assignment=(4 * draft.assignment + _noise(draft.assignment, "keys")).softmax(-1))
    recoding, weights = Recoding(draft, stream(0, "evaluation", "recoding")), _noise(draft.rows, "loss")
    plain, recoded = (
        controller(draft, constraints),
        controller(recoding.draft(draft), recoding.constraints(constraints)),
    )
    pairs = [
        (recoding.rows(plain.cycles), recoded.cycles),
        (recoding.rows(plain.rows), recoded.rows),
        (_gradients(controller, plain, weights), _gradients(controller, recoded, recoding.rows(weights))),
    ]
    is_hard_equal = torch.equal(recoding.rows(likeliest(plain.rows)), likeliest(recoded.rows))
    return is_hard_equal and all(torch.allclose(*pair, rtol=1e-7, atol=1e-9) for pair in pairs)


def _is_matched(controllers: dict[str, Controller], cases: Sequence[Case]) -> bool:
    draft, constraints = evidence(cases, torch.float64)
    work = []
    for arm in ("full", "shuffled"):
        with FlopCounterMode(display=False) as counter:
            controllers[arm](draft, constraints)
        work.append(counter.get_total_flops())
    full, shuffled = (features(draft, constraints, arm) for arm in ("full", "shuffled"))
    is_same = (full.candidates[..., None, :] == shuffled.candidates[..., None, :, :]).all(-1)
    repeats = (full.candidates[..., None, :] == full.candidates[..., None, :, :]).all(-1).sum(-1)
    is_moved = not is_same.diagonal(dim1=-2, dim2=-1).all()
    return work[0] == work[1] and is_moved and is_same.sum(-1).equal(repeats) and full.rows.equal(shuffled.rows)


def _is_myopic(cases: Sequence[Case]) -> bool:
    def seen_without(draft: Draft, dropped: range) -> Tensor:
        kept = [
            case.traces.subset(i for i, each in enumerate(case.traces) if len(each.word) - 1 not in dropped)
            for case in cases
        ]
        return shown_to("one_step", Scene(draft, Constraints(kept), draft.rows))

    draft, _ = evidence(cases, torch.float64)
    whole, no_long, no_short = (seen_without(draft, dropped) for dropped in (range(0), range(2, 99), range(1, 2)))
    return torch.allclose(whole, no_long) and not torch.allclose(whole, no_short)


def _is_sealed(controller: Controller, cases: Sequence[Case]) -> bool:
    source = deepcopy(list(cases))
    draft, constraints = evidence(source, torch.float64)
    rows = controller(draft, constraints).rows.detach()
    machines = seal(rows, [case.declared for case in source], constraints)
    before = [machine.table.tolist() for machine in machines]
    for tensor in (rows, draft.rows, draft.declared):
        tensor.fill_(torch.nan)
    for case in source:
        for array in (case.declared.table, case.traces.starts, case.traces.symbols, case.traces.answers):
            array.fill(0)
    return before == [machine.table.tolist() for machine in machines]
