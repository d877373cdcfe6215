"""Both lattices against the plainest reference: make each edit, and run each trace."""

from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch

from lightning_interventions.machine_repair.learned import Constraints, Draft, consequences, lattice
from lightning_interventions.machine_repair.learned.constraints import TraceBatch
from lightning_interventions.machine_repair.learned.forward_backward import ForwardBackward
from lightning_interventions.machine_repair.solver.edits import Edits
from lightning_interventions.machine_repair.synthetic.random_machines import random_machine, random_traces
from lightning_interventions.machine_repair.traces import Traces


def problem(seed, states=3, answers=4, lengths=(0, 1, 2, 2, 3, 4, 6)):
    """A machine, and the traces of another."""
    rng = np.random.default_rng(seed)
    machine, other = (random_machine(rng, states, 2, 2, answers) for _ in range(2))
    return machine, random_traces(rng, other, lengths)


def softened(draft):
    noise = torch.rand(draft.rows.shape, dtype=torch.float64, generator=torch.manual_seed(0)) * draft.support
    keys = torch.rand(draft.assignment.shape, dtype=torch.float64).softmax(-1)
    return replace(draft, rows=noise / noise.sum(-1, keepdim=True), assignment=keys)


def chances(rows, assignment, traces, unordered=False):
    found, states = [], len(rows)
    for start, (*word, observer), answer, _ in traces:
        spread = assignment[start]
        for action in word:
            spread = spread @ (rows[:, word].mean(1) if unordered else rows[:, action])[:, :states]
        found.append(spread @ rows[:, observer, answer])
    return np.array(found)


def structure(rows, declared):
    pairs = list(combinations(range(len(rows)), 2))
    collisions, confusions = (sum((rows[s, part] * rows[t, part]).sum() for s, t in pairs) for part in ([0, 1], [2, 3]))
    reached = np.minimum(rows[:, :2].sum((0, 1)), 1).sum()
    return np.array([(rows * declared).sum(), (rows**2).sum(), -confusions, collisions, reached])


def groups(traces):
    words = [trace.word[:-1] for trace in traces]
    by_length = [[min(len(word), 5) == length for word in words] for length in range(6)]
    repeated = [len(word) > 1 and len(set(word)) == 1 for word in words]
    return np.array([*by_length, repeated, [len(set(word)) > 1 for word in words], [True] * len(words)], float)


@pytest.mark.parametrize(("states", "answers", "unordered"), [(3, 4, False), (4, 2, False), (3, 3, True)])
def test_every_channel_of_every_soft_edit_is_exact(states, answers, unordered):
    machines, traces = zip(problem(1, states, answers), problem(2, states, answers, (5, 1, 3)), strict=True)
    draft = softened(Draft.of(machines, torch.float64))
    gamma = torch.rand(*draft.rows.shape[:-1], 1, dtype=torch.float64)
    if unordered:
        batch = TraceBatch.of(Constraints(traces), draft).unordered()
        delta = lattice.edit_consequences(draft, batch, ForwardBackward(draft, batch), gamma)
    else:
        delta = consequences(draft, Constraints(traces), gamma)
    assert not delta[~draft.support].any()
    for index, state, symbol, value in draft.support.nonzero().tolist():
        rows, keys, declared = (each[index].numpy() for each in (draft.rows, draft.assignment, draft.declared))
        edited = rows.copy()
        edited[state, symbol] += gamma[index, state, symbol].item() * (
            np.eye(rows.shape[-1])[value] - rows[state, symbol]
        )
        before, after = (chances(each, keys, traces[index], unordered) for each in (rows, edited))
        parts = after - before, abs(after - before), np.log((after + lattice.FLOOR) / (before + lattice.FLOOR))
        expected = [groups(traces[index]) @ part for part in parts]
        expected.append(structure(edited, declared) - structure(rows, declared))
        np.testing.assert_allclose(delta[index, state, symbol, value], np.concatenate(expected), atol=1e-12)


def test_traffic_is_each_cell_times_its_gradient():
    machine, traces = problem(3)
    draft = softened(Draft.of([machine], torch.float64))
    draft.rows.requires_grad_()
    batch = TraceBatch.of(Constraints([traces]), draft)
    passes = ForwardBackward(draft, batch)
    used, agreeing = passes.usage(batch.groups()[..., -1:].double())
    (slopes,) = torch.autograd.grad(passes.agreement.sum(), draft.rows)
    torch.testing.assert_close(agreeing[:, 0], draft.rows * slopes)
    assert used.sum().item() == pytest.approx(len(traces.symbols))


def failures(table, traces):
    count = 0
    for value, word, answer, _ in traces:
        for symbol in word:
            value = -1 if value < 0 else table[value][symbol]
        count += value != answer
    return count


@pytest.mark.parametrize(("seed", "answers", "unknown"), list(product(range(3), (2, 6), (0, 3))))
def test_the_definite_lattice_counts_each_edits_failures(seed, answers, unknown, monkeypatch):
    monkeypatch.setattr("lightning_interventions.machine_repair.solver.edits.BATCH_ENTRIES", 50)
    machine, traces = problem(seed, 4, answers, [0, 1, 2, 3, 5, 9] * 6)
    machine.table.flat[np.random.default_rng(seed).permutation(16)[:unknown]] = -1
    extra = Edits(machine, machine.table, traces, np.arange(16)).extra_failures()
    for row, value in np.ndindex(extra.shape):
        edited = machine.table.copy()
        edited.flat[row] = value
        is_legal = value < machine.sizes[row]
        assert extra[row, value] == (failures(edited, traces) - failures(machine.table, traces) if is_legal else np.inf)
    if not unknown:
        soft = consequences(Draft.of([machine]), Constraints([traces]))[0, ..., lattice.AGREEMENT].flatten(0, 1)
        np.testing.assert_allclose(soft, np.where(np.isinf(extra), 0, -extra))


def test_no_traces_have_no_consequences():
    delta = consequences(Draft.of([problem(0)[0]]), Constraints([Traces.of([])]))
    assert not delta[..., : lattice.DECLARATION].any()
