"""The quantum network beside QuTiP's `mesolve`, from the same arrays to the same states, set-up included.

QuTiP gets its fastest listed integrator at the loosest tolerance that keeps the error below 1e-8. Each error is the
largest over all entries and times, against QuTiP at its tightest, or against SciPy's `expm` for a small network.
"""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import qutip
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits
from timing import Row, best_time, command_seconds

from quantum_ext import Drive, Network, Schedule

TIMES = np.linspace(0, 5, 50)
ACCURACY = 1e-8
TOLERANCES = (1e-7, 1e-8, 1e-9, 1e-10, 1e-11, 1e-12, 1e-13)
SECONDS_A_CONTENDER = 0.6


@dataclass
class Case:
    name: str
    couplings: np.ndarray
    rates: np.ndarray
    dephasing: np.ndarray
    methods: Sequence[str] = ("adams",)

    def ours(self) -> np.ndarray:
        return Network(self.couplings, self.rates, self.dephasing).evolve(self.start(), TIMES)

    def start(self) -> np.ndarray:
        return np.diag(np.eye(1, len(self.rates), dtype=complex)[0])

    def from_jumps(self, options: dict[str, Any]) -> list[qutip.Qobj]:
        size, strengths = len(self.rates), np.sqrt(self.rates + np.diag(self.dephasing))
        edges = np.argwhere(strengths).tolist()
        jumps = [strengths[i, j] * qutip.projection(size, i, j, dtype="csr") for i, j in edges]
        generator = qutip.liouvillian(qutip.Qobj(sparse.csr_matrix(self.couplings)))
        if jumps:
            # Summing them first is several times faster than passing them as c_ops.
            generator += qutip.liouvillian(None, jumps)
        return qutip.mesolve(generator, qutip.Qobj(self.start()), TIMES, options=options).states

    def liouvillian(self) -> qutip.Qobj:
        size, jumps = len(self.rates), self.rates + np.diag(self.dephasing)
        (to, source), widths = jumps.nonzero(), jumps.sum(0) / 2
        gain = sparse.csr_matrix((jumps[to, source], (to * (size + 1), source * (size + 1))), shape=(size**2,) * 2)
        drift = qutip.Qobj(sparse.csr_matrix(-1j * self.couplings - np.diag(widths)))
        coherent = qutip.spre(drift) + qutip.spost(drift.dag())
        return coherent + qutip.Qobj(gain, dims=coherent.dims)

    def direct(self, options: dict[str, Any]) -> list[qutip.Qobj]:
        return qutip.mesolve(self.liouvillian(), qutip.Qobj(self.start()), TIMES, options=options).states

    def reference(self) -> np.ndarray:
        if len(self.rates) > 32:
            return np.array([state.full() for state in self.direct(options_for("vern9", 1e-12))])
        step, vectors = linalg.expm(self.liouvillian().full() * TIMES[1]), [self.start().ravel()]
        for _ in TIMES[1:]:
            vectors.append(step @ vectors[-1])
        return np.reshape(vectors, (-1, *self.rates.shape)).mT


def options_for(method: str, tolerance: float) -> dict[str, Any]:
    limits = {} if method == "diag" else {"atol": tolerance / 100, "rtol": tolerance, "nsteps": 10**9}
    return {"method": method, "normalize_output": False, **limits}


def weighted(name: str, edges: np.ndarray, **options: Any) -> Case:
    """Couplings from 0.5 to 1.5, a rate up to 0.2 one way along every edge, and dephasing up to 0.2."""
    random, upper = np.random.default_rng(len(edges)), np.triu(edges | edges.T, 1)
    couplings = upper * random.uniform(0.5, 1.5, edges.shape)
    forward = random.random(edges.shape) < 0.5
    rates = ((upper & forward) | (upper & ~forward).T) * random.uniform(0, 0.2, edges.shape)
    dephasing = random.uniform(0, 0.2, len(edges))
    return Case(f"{name}, {len(edges):,} nodes", couplings + couplings.T, rates, dephasing, **options)


def random_graph(size: int, name: str = "Random graph", **options: Any) -> Case:
    return weighted(name, np.triu(np.random.default_rng(0).random((size, size)) < 8 / (size - 1)), **options)


def ring(size: int) -> Case:
    return weighted("Ring", np.roll(np.eye(size, dtype=bool), 1, 0))


def lattice(side: int) -> Case:
    path = np.eye(side, k=1)
    return weighted("Square lattice", np.kron(path, np.eye(side)) + np.kron(np.eye(side), path) > 0)


def tree(size: int) -> Case:
    return weighted("Binary tree", (np.arange(size) - 1) // 2 == np.arange(size)[:, None])


def complete(size: int) -> Case:
    case = weighted("Complete graph", np.ones((size, size), bool))
    case.couplings /= np.sqrt(size)
    case.rates /= np.sqrt(size)
    return case


def stiff(size: int) -> Case:
    """One rate and one node's dephasing are 1e6."""
    case = random_graph(size, "Stiff", methods=("diag", "lsoda") if size <= 16 else ("diag",))
    case.rates[2, 1] = case.dephasing[-1] = 1e6
    return case


def closed(size: int) -> Case:
    case = random_graph(size, "No dissipation")
    case.rates[:] = case.dephasing[:] = 0
    return case


def error_of(states: Any, reference: np.ndarray) -> float:
    arrays = (state.full() if isinstance(state, qutip.Qobj) else state for state in states)
    return max(np.abs(array - expected).max() for array, expected in zip(arrays, reference, strict=True))


def tuned(solve: Callable[[dict[str, Any]], Any], methods: Sequence[str], reference: np.ndarray) -> dict[str, Any]:
    seconds = {}
    for method in methods:
        for tolerance in TOLERANCES:
            started = time.perf_counter()
            states = solve(options_for(method, tolerance))
            elapsed = time.perf_counter() - started
            if error_of(states, reference) <= ACCURACY or method == "diag":
                break
        seconds[method, tolerance] = elapsed
    return options_for(*min(seconds, key=seconds.__getitem__))


def race(
    name: str, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]], reference: np.ndarray
) -> Iterator[Row]:
    # QuTiP has run already, to find its tolerance.
    ours()
    our_seconds, states = best_time(ours, seconds=SECONDS_A_CONTENDER)
    our_cell = f"{our_seconds * 1e3:,.2f} ms ({error_of(states, reference):.0e})"
    for peer, solve in peers.items():
        seconds, states = best_time(solve, seconds=SECONDS_A_CONTENDER)
        cell = f"{seconds * 1e3:,.1f} ms ({error_of(states, reference):.0e}), {peer}"
        yield name, our_cell, cell, f"{seconds / our_seconds:.1f}x"


def constant_rows(case: Case) -> Iterator[Row]:
    reference = case.reference()
    options = tuned(case.direct, case.methods, reference)
    peers: dict[str, Callable[[], Any]] = {
        f"jumps, {options['method']}": partial(case.from_jumps, options),
        f"Liouvillian, {options['method']}": partial(case.direct, options),
    }
    yield from race(case.name, case.ours, peers, reference)


def pulse(time: float) -> float:
    return 3 * np.exp(-(((time - 2) / 0.3) ** 2))


def driven_rows(size: int, *, with_short_steps: bool = True) -> Iterator[Row]:
    case, detuning = random_graph(size, "Gaussian pulse"), np.linspace(-1, 1, size)

    def ours() -> np.ndarray:
        drive = Drive(Network(case.couplings, case.rates, case.dephasing), [(pulse, Network(energies=detuning))])
        return Schedule([(TIMES[-1], drive)]).evolve(case.start(), TIMES)

    def peer(options: dict[str, Any]) -> list[qutip.Qobj]:
        generator = [case.liouvillian(), [qutip.liouvillian(qutip.qdiags(detuning, dtype="csr")), pulse]]
        return qutip.mesolve(generator, qutip.Qobj(case.start()), TIMES, options=options).states

    reference = np.array([state.full() for state in peer(options_for("vern9", 1e-12))])
    options = tuned(peer, case.methods, reference)
    peers: dict[str, Callable[[], Any]] = {"free steps": partial(peer, options)}
    if with_short_steps:  # what QuTiP needs to be as sure of finding a short pulse
        peers["steps of T/8192"] = partial(peer, options | {"max_step": TIMES[-1] / 8192})
    yield from race(case.name, ours, peers, reference)


def steady_rows(case: Case) -> Iterator[Row]:
    def ours() -> list[np.ndarray]:
        return [Network(case.couplings, case.rates, case.dephasing).steady_state()]

    def peer() -> list[qutip.Qobj]:
        return [qutip.steadystate(case.liouvillian())]

    yield from race(f"Steady state: {case.name.lower()}", ours, {"steadystate": peer}, peer()[0].full()[None])


def memory_row(size: int) -> Row:
    case = random_graph(size, "Populations")
    tracemalloc.start()
    started = time.perf_counter()
    Network(case.couplings, case.rates, case.dephasing).populations(0, TIMES)
    seconds, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return case.name, f"{seconds:.1f} s, {peak / 2**20:,.0f} MiB", f"{peak / (16 * size**2):.1f} density matrices", "-"


def study_row(size: int) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        seconds = command_seconds("quantum", f"network.size={size}", f"out={folder}")
    return f"The study, {size:,} nodes, the whole command", f"{seconds:.1f} s", "-", "-"


def quick_rows() -> Iterator[Row]:
    """Where the lead over QuTiP is smallest, and the study."""
    with threadpool_limits(1):
        for size in (4, 16):
            yield from driven_rows(size, with_short_steps=False)
        for case in (ring(32), ring(144), lattice(6), lattice(12)):
            yield next(constant_rows(case))
    yield study_row(500)


def rows() -> Iterator[Row]:
    several = ("adams", "vern7", "vern9", "diag")
    with threadpool_limits(1):
        for case in (
            *(random_graph(size, methods=several) for size in (2, 4, 8, 16)),
            *(random_graph(size, methods=several[:3]) for size in (32, 64, 128)),
            *map(random_graph, (256, 512)),
            *(ring(32), ring(256), lattice(12), tree(127), complete(16), complete(64), closed(64)),
            *map(stiff, (4, 16, 32)),
        ):
            yield from constant_rows(case)
        for size in (4, 16, 64):
            yield from driven_rows(size)
        for case in (random_graph(8), random_graph(48), ring(128)):
            yield from steady_rows(case)
        yield memory_row(2000)
    yield study_row(500)


if __name__ == "__main__":
    for row in quick_rows():
        print(" | ".join(row), flush=True)
