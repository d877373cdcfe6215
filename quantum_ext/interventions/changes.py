"""Pruning, regrowth, modulation and challenge. Each returns a new network and its budget."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from quantum_ext import inputs
from quantum_ext.distances.budgets import Budget
from quantum_ext.errors import QuantumError
from quantum_ext.model.network import Network, require_constant, require_like
from quantum_ext.tasks.definitions import Task
from quantum_ext.tasks.gradient import task_gradient

Kind = Literal["couplings", "rates"]
# Gains closer than this differ by the solver's error alone.
TIE = 1e-9


@dataclass(frozen=True)
class Change:
    """It unpacks as `network, budget`."""

    network: Network
    budget: Budget
    edges: tuple[tuple[int, int], ...] = ()
    """The entries pruned or regrown, in order of rank."""
    strengths: tuple[float, ...] = ()
    """Of each control."""

    def __iter__(self) -> Any:
        return iter((self.network, self.budget))


def prune(network: Network, count: int, *, time: float, kind: Kind = "couplings") -> Change:
    """Removes exactly `count` of the weakest edges; of equals, the first in row order.

    A coupling is masked and keeps its value, while a rate becomes 0.
    """
    require_constant(network)
    strengths = np.abs(_edges(network, kind))
    rows, columns = np.nonzero(strengths)
    count = inputs.as_count(count, f"With {len(rows):,} active {kind}, count", maximum=len(rows))
    chosen = np.argsort(strengths[rows, columns], kind="stable")[:count]
    rows, columns = rows[chosen], columns[chosen]
    if kind == "rates":
        pruned = network.replace(rates=_put(network.rates, rows, columns, 0))
    else:
        pruned = network.replace(mask=_put_both(network.mask, rows, columns, False))
    return Change(pruned, Budget(network, pruned, time), _pairs(rows, columns))


def regrow(
    network: Network, count: int, task: Task, *, permitted: Network | None = None, kind: Kind = "couplings"
) -> Change:
    """Restores exactly `count` absent edges: those whose gradient, times their value, promises most.

    `permitted` is a network that has the edges, with their values; by default they are the masked couplings.
    """
    require_constant(network)
    inputs.check_type(task, Task, "task")
    values = _permitted_values(network, permitted, kind)
    rows, columns = np.nonzero(values)
    count = inputs.as_count(count, f"With {len(rows):,} permitted {kind} absent, count", maximum=len(rows))

    def gains(at: Network) -> np.ndarray:
        return np.round((getattr(task_gradient(at, task), kind) * values)[rows, columns] / TIE)

    order = np.argsort(-(first := gains(network)), kind="stable")
    if not np.diff(first[order[: count + 1]]).all():
        # A coupling that bridges a gap, or closes an odd cycle, may act only at second order: put it partly there.
        order = np.lexsort((-gains(_restored(network, values / 4, rows, columns, kind)), -first))
    rows, columns = rows[order[:count]], columns[order[:count]]
    regrown = _restored(network, values, rows, columns, kind)
    return Change(regrown, Budget(network, regrown, task.time), _pairs(rows, columns))


def modulate(network: Network, control: Network, strength: float = 1.0, *, time: float) -> Change:
    """Adds `strength` times the control's Hamiltonian, rates and dephasing."""
    require_constant(network)
    strength = inputs.as_number(strength, "strength")
    modulated = controlled(network, [control], [strength])
    return Change(modulated, Budget(network, modulated, time), strengths=(strength,))


def challenge(
    network: Network,
    *,
    time: float,
    coupling_scale: Any = 1.0,
    rate_scale: Any = 1.0,
    dephasing: Any = 0.0,
    disorder: float = 0.0,
    seed: Any = 0,
) -> Change:
    """Scales couplings and rates, adds dephasing, and adds normal draws of deviation `disorder` to the energies.

    A scale is one number or a matrix, whose zeros cut edges. One seed gives every network the same draws.
    """
    require_constant(network)
    size = network.size
    draws = inputs.as_generator(seed).normal(scale=inputs.as_duration(disorder, "disorder"), size=size)
    challenged = network.replace(
        couplings=network.couplings * _amount(coupling_scale, "coupling_scale", (size, size)),
        rates=network.rates * _amount(rate_scale, "rate_scale", (size, size)),
        dephasing=network.dephasing + _amount(dephasing, "dephasing", (size,)),
        energies=network.energies + draws,
    )
    return Change(challenged, Budget(network, challenged, time))


def controlled(network: Network, controls: Iterable[Network], strengths: Iterable[float]) -> Network:
    """A control on a masked pair opens it, with the control's coupling alone."""
    totals = {name: getattr(network, name) for name in ("rates", "dephasing", "energies")}
    added = np.zeros_like(network.couplings)
    for control, strength in zip(controls, strengths, strict=True):
        require_like(network, control, "A control")
        added += strength * control.mask * control.couplings
        totals = {name: total + strength * getattr(control, name) for name, total in totals.items()}
    couplings = np.where(added != 0, network.mask * network.couplings + added, network.couplings)
    return network.replace(couplings=couplings, mask=network.mask | (added != 0), **totals)


def _edges(network: Network, kind: str) -> np.ndarray:
    """The value of each active edge, once."""
    if not isinstance(kind, str) or kind not in ("couplings", "rates"):
        raise QuantumError(f"kind must be 'couplings' or 'rates', not {kind!r}.")
    return network.rates if kind == "rates" else np.triu(network.mask * network.couplings, 1)


def _permitted_values(network: Network, permitted: Network | None, kind: str) -> np.ndarray:
    is_absent = _edges(network, kind) == 0
    if permitted is not None:
        require_like(network, permitted, "permitted")
        return is_absent * _edges(permitted, kind)
    if kind == "rates":
        raise QuantumError("A pruned rate keeps no value: pass a network that has the rates as permitted=.")
    return is_absent * np.triu(network.couplings, 1)


def _restored(network: Network, values: np.ndarray, rows: np.ndarray, columns: np.ndarray, kind: str) -> Network:
    if kind == "rates":
        return network.replace(rates=_put(network.rates, rows, columns, values[rows, columns]))
    couplings = _put_both(network.couplings, rows, columns, values[rows, columns])
    return network.replace(couplings=couplings, mask=_put_both(network.mask, rows, columns, True))


def _put(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: Any) -> np.ndarray:
    matrix = matrix.copy()
    matrix[rows, columns] = values
    return matrix


def _put_both(matrix: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: Any) -> np.ndarray:
    return _put(_put(matrix, rows, columns, values), columns, rows, values)


def _pairs(rows: np.ndarray, columns: np.ndarray) -> tuple[tuple[int, int], ...]:
    return tuple(zip(rows.tolist(), columns.tolist(), strict=True))


def _amount(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    amount = inputs.as_array(value, name, real=True)
    if amount.shape not in ((), shape):
        raise QuantumError(f"{name} must be one number or have shape {shape}, but has shape {amount.shape}.")
    inputs.check_nonnegative(amount, name)
    return amount
