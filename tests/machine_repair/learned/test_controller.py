"""The receipt, the mechanics gates, what each arm is shown, and what a successor must prove."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from lightning_interventions.errors import InterventionError
from lightning_interventions.machine_repair import Recipe, make_cases
from lightning_interventions.machine_repair.learned import (
    ARMS,
    Constraints,
    Controller,
    ControllerModule,
    Draft,
    arms,
    audit,
    check_gates,
    consequences,
    features,
    gates,
    gradient_repair,
    lattice_search,
    seal,
)
from lightning_interventions.machine_repair.learned.constraints import TraceBatch
from lightning_interventions.machine_repair.learned.scoring import evidence, score
from lightning_interventions.machine_repair.traces import Traces


@cache
def cases():
    return make_cases(Recipe(traces=50, longest=4, faults=1), 0, 64)


def small(arm="full"):
    torch.manual_seed(0)
    return Controller(4, 4, 2, arm).double()


def shown(count=3):
    return evidence(cases()[:count], torch.float64)


def test_the_receipt_at_full_width_row_by_row():
    with torch.device("meta"):
        controller = Controller(704, 384)
    assert controller.receipt() == {
        "counterfactual_stem": 90_816,
        "row_context_stem": 45_760,
        "memory_initializer": 12_672,
        "residual_blocks": 7_939_712,
        "memory_cell": 1_255_680,
        "memory_projection": 270_336,
        "candidate_readout": 2_113,
        "row_gate": 1_089,
        "halt_head": 385,
        "log_scales": 4,
    }
    assert sum(each.numel() for each in controller.parameters()) == 9_618_567


def test_every_gate_passes():
    judged = check_gates(small(), make_cases(Recipe(faults=1, withheld=0), 1, 16), cases())
    assert len(judged) == 11 and [gate.claim for gate in judged if not gate.passed] == []


def altered(method, change):
    return lambda *arguments: change(method(*arguments))


def rows_altered(change):
    return Controller, "_cycle", altered(Controller._cycle, lambda step: (change(step[0]), *step[1:]))


def by_position(rows):
    tilted = rows * torch.arange(1, 1 + rows.shape[-1])
    return tilted / tilted.sum(-1, keepdim=True)


BREAKAGES = {
    "within the limit": (gates, "MAX_PARAMETERS", 10),
    "The controller takes": (Controller, "forward", lambda *shown, oracle=None, real=Controller.forward: real(*shown)),
    "The forward pass": rows_altered(lambda rows: rows.detach() + 0 * rows),
    "Every row stays": rows_altered(lambda rows: rows * 0.9),
    "Values that a row": rows_altered(lambda rows: rows + 1e-200),
    "Relabelling commutes": rows_altered(by_position),
    "Shuffling keeps": (arms.FeatureExtractor, "_shuffle", altered(arms.FeatureExtractor._shuffle, torch.zeros_like)),
    "One-step features": (TraceBatch, "one_step", lambda batch: batch),
    "A sealed machine": (gates, "seal", lambda rows, declared, constraints: declared),
    "The non-learned search": (gates, "lattice_search", lambda draft, constraints: draft.rows),
}


@pytest.mark.parametrize("claim", BREAKAGES)
def test_each_gate_catches_the_fault_that_it_is_there_for(claim, monkeypatch):
    monkeypatch.setattr(gates, "audit", lambda *_: gates.GateResult("", True))
    monkeypatch.setattr(gates, "ARMS", ("full", "shuffled"))
    monkeypatch.setattr(gates, "CHECKED_CASES", 1)
    monkeypatch.setattr(*BREAKAGES[claim])
    controller = Controller(4, 4, 1)
    assert [gate.passed for gate in check_gates(controller, cases()[:2], cases()) if claim in gate.claim] == [False]


@pytest.mark.parametrize("judged", [[], [gates.GateResult("Rows hold", True), gates.GateResult("It commutes", False)]])
def test_no_fit_starts_before_the_gates_pass(judged):
    trainer = Trainer(max_steps=1, logger=False, enable_checkpointing=False)
    with pytest.raises(InterventionError, match="until the mechanics gates pass"):
        trainer.fit(ControllerModule(Controller(), cases(), judged))


def test_the_only_evidence_is_traces_bound_to_their_hash():
    draft, constraints = shown()
    for wrong in (draft.rows, [cases()[0].hidden], [cases()[0].hidden.table]):
        with pytest.raises(InterventionError, match="list of Traces"):
            Constraints(wrong)
    for contender in (small(), consequences, lattice_search, gradient_repair):
        with pytest.raises(InterventionError, match="must be Constraints"):
            contender(draft, draft.rows)
    traces = [Traces.of(case.traces) for case in cases()[:3]]
    bound = Constraints(traces)
    assert bound.digests == constraints.digests
    traces[1].answers[0] ^= 1
    with pytest.raises(InterventionError, match="changed since"):
        small()(draft, bound)


def test_the_row_under_repair_is_withheld_the_traces_single_it_out_and_another_row_stays_open():
    def fitting(case, row):
        found = []
        for value in range(case.hidden.sizes[row]):
            table = case.hidden.table.copy()
            table.flat[row] = value
            names = case.hidden.with_table(table)
            found += [value] * all(
                names.run(names.states[start], [names.symbols[each] for each in word[:-1]], names.symbols[word[-1]])
                == names.values(word[-1])[answer]
                for start, word, answer, _ in case.traces
            )
        return found

    for case in cases()[:20]:
        faulty, withheld = case.damaged
        assert case.declared.table.flat[withheld] == case.declared.table.flat[case.blind] == -1
        assert case.declared.table.flat[faulty] != case.hidden.table.flat[faulty]
        assert fitting(case, withheld) == [case.hidden.table.flat[withheld]] and case.hidden.sizes[withheld] > 1
        assert len(fitting(case, case.blind)) == case.candidates[case.blind].sum() == case.hidden.sizes[case.blind]
    draft, constraints = shown(20)
    sealed = seal(lattice_search(draft, constraints), [case.declared for case in cases()[:20]], constraints)
    assert all(machine.table.flat[case.blind] == -1 for machine, case in zip(sealed, cases(), strict=False))


def test_the_unlearned_repairs_recover_single_deep_faults():
    faults = make_cases(Recipe(faults=1, withheld=0), 2, 96)
    assert score(lattice_search, faults)["exact"] == 1
    assert score(gradient_repair, faults)["exact"] > 0.9
    assert score(partial(lattice_search, edits=0), faults)["exact"] == 0


def test_each_ablation_removes_what_it_names_and_nothing_else():
    draft, constraints = shown()
    full = features(draft, constraints)
    torch.testing.assert_close(features(draft, constraints, "unsigned").candidates, full.candidates.abs())
    torch.testing.assert_close(features(draft, constraints, "fixed_cycle"), full)

    short = [case.traces.subset(np.flatnonzero(np.diff(case.traces.offsets) <= 2)) for case in cases()[:3]]
    torch.testing.assert_close(features(draft, constraints, "one_step"), features(draft, Constraints(short)))

    backwards = Constraints(
        [
            Traces.of(each._replace(word=[*each.word[-2::-1], each.word[-1]]) for each in case.traces)
            for case in cases()[:3]
        ]
    )
    torch.testing.assert_close(*(features(draft, each, "commutative") for each in (constraints, backwards)))
    torch.testing.assert_close(features(draft, Constraints(short), "commutative"), features(draft, Constraints(short)))
    assert not torch.allclose(features(draft, backwards).candidates, full.candidates)
    assert len({sum(small(arm).receipt().values()) for arm in ARMS}) == 1


def test_the_widened_arm_tries_no_edit(monkeypatch):
    monkeypatch.delattr(arms, "edit_consequences")
    assert small("widened")(*shown()).rows.isfinite().all()


def test_fixed_cycles_have_no_gates_and_no_halting_and_otherwise_the_last_hazard_counts():
    fixed = small("fixed_cycle")(*shown())
    assert (fixed.gates == 1).all() and fixed.rows.equal(fixed.cycles[-1])
    full = small()(*shown())
    first, last = full.hazards
    halts = torch.stack([first, (1 - first) * last])
    torch.testing.assert_close(full.weights, halts / halts.sum(0))
    assert (full.gates < 1).all()


def test_every_parameter_on_the_receipt_is_used():
    outcome = (controller := small())(*shown())
    outcome.rows.square().sum().backward()
    idle = [name for name, each in controller.named_parameters() if not each.grad.abs().max() > 1e-12]
    assert idle == ["candidate_readout.0.bias", "candidate_readout.1.bias"]  # a softmax ignores a common shift


def test_shuffling_permutes_each_rows_consequences():
    full, shuffled = (features(*shown(), arm).candidates.flatten(0, 2).tolist() for arm in ("full", "shuffled"))
    assert full != shuffled and list(map(sorted, full)) == list(map(sorted, shuffled))


def leave_one_out(given):
    others = given.draft.support.sum(-1, keepdim=True) - 1
    return (given.hidden.sum(-1, keepdim=True) - given.hidden) / others


def all_alike(given):
    delta = consequences(given.draft, given.constraints)
    return delta.mean(-2, keepdim=True).expand_as(delta)


def smuggled(given):
    """It ignores the given's hidden machine, so only the probe can catch it."""
    return Draft.of([case.hidden for case in cases()], torch.float64).rows + given.draft.rows / 10


@pytest.mark.parametrize(
    ("feature", "findings"),
    [
        (lambda given: given.hidden, {"swapped", "predicts"}),
        (leave_one_out, {"swapped", "predicts"}),
        (all_alike, {"look alike"}),
        (smuggled, {"predicts"}),
    ],
    ids=["exposed target", "leave-one-out mean", "all_alike", "smuggled target"],
)
def test_the_audit_flags_each_recorded_leak(feature, findings):
    found = " ".join(audit(feature, cases()).findings)
    assert all(finding in found for finding in findings)
    assert ("swapped" in found, "predicts" in found) == ("swapped" in findings, "predicts" in findings)


def test_the_audit_passes_honest_features_even_those_that_recover_a_determined_row():
    def solved(given):
        rows = lattice_search(replace(given.draft, rows=shown(64)[0].rows), given.constraints, 3)
        return torch.stack([rows, given.draft.rows], -1)

    for feature in (solved, lambda given: torch.rand_like(given.hidden), partial(gates.arm_features, "shuffled")):
        assert audit(feature, cases()).findings == []
    with pytest.raises(InterventionError, match="shape must begin"):
        audit(lambda given: given.hidden[0], cases())
