"""A Hamiltonian from a file as the arguments of a network, and the checks of its units."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from quantum_ext import inputs
from quantum_ext.errors import QuantumError
from quantum_ext.model.graphs import require_nodes
from quantum_ext.model.units import hbar_in

# A matrix that was computed in single precision is this far from Hermitian, relative to its largest coupling.
ROUNDING = 1e-6
_MENTIONS = {
    "cm-1": re.compile(r"\bcm ?(\^?[{(]?-1|⁻¹)|\b1/cm\b|\b[Ww]avenumbers?\b"),
    "meV": re.compile(r"\bmeV\b"),
    "eV": re.compile(r"\beV\b"),
    "rad/ps": re.compile(r"\brad/ps\b"),
}


def hamiltonian_arguments(value: Any) -> dict[str, Any]:
    """`couplings`, `energies`, and `nodes` that count from 1, as the sites of a published Hamiltonian do."""
    require_nodes(math.isqrt(np.size(value)))
    matrix = inputs.as_matrix(value, "The Hamiltonian")
    energies = matrix.diagonal().real.copy()
    matrix -= np.diag(energies)
    if (differs := np.abs(matrix - matrix.conj().T) > ROUNDING * np.abs(matrix).max()).any():
        row, column = np.argwhere(differs)[0]
        if row == column:
            raise QuantumError(f"The diagonal is not real in row {row + 1}: give a decay as a loss rate or a sink.")
        ours, mirrored = (f"{each if each.imag else each.real:.9g}" for each in matrix[[row, column], [column, row]])
        raise QuantumError(
            f"A Hamiltonian must be Hermitian, but row {row + 1}, column {column + 1} has {ours}, and row "
            f"{column + 1}, column {row + 1} has {mirrored}: fill in both triangles alike. A list of edges needs a "
            "header, such as source,target,coupling."
        )
    return {"couplings": (matrix + matrix.conj().T) / 2, "energies": energies, "nodes": range(1, len(matrix) + 1)}


def check_mentioned_units(lines: Iterable[str], units: str | None) -> None:
    """A file that says which units it is in must not be read in others."""
    text = "".join(line[:1000] for line in lines)
    mentioned = [name for name, pattern in _MENTIONS.items() if pattern.search(text)]
    if mentioned and units not in mentioned:
        raise QuantumError(
            f"It mentions {mentioned[0]}, but would be read {f'in {units}' if units else 'with hbar = 1'}: give "
            f"network.units={mentioned[0]} (in Python, units=), or delete the mention if it is not about the values."
        )


def hbar_for(units: str, stored: Any) -> float:
    hbar = hbar_in(units)
    if stored is not None and not math.isclose(stored := inputs.as_number(stored, "hbar"), hbar, rel_tol=1e-3):
        raise QuantumError(f"Its hbar is {stored:g}, but {units} means {hbar:g}: leave out one or the other.")
    return hbar
