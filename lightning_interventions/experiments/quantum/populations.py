"""Where the walker is during a task."""

import numpy as np

from quantum_ext.tasks.definitions import Classification

from .problem import Problem
from .results import Populations

MAX_NODES = 32


def evolve_populations(problem: Problem, times: np.ndarray) -> np.ndarray:
    network, task = problem.network, problem.task
    start = task.first_input(network.size) if isinstance(task, Classification) else problem.source
    return network.populations(start, times)


def stored_populations(problem: Problem, populations: np.ndarray) -> Populations:
    """The source, the target and the nodes that get fullest are listed, and any others are summed."""
    size = problem.declared.size
    peaks = populations[:, :size].max(0)
    peaks[[problem.source, problem.target]] = np.inf
    order = np.argsort(-peaks, kind="stable")
    return {
        "nodes": {problem.nodes[node]: populations[:, node].tolist() for node in np.sort(order[:MAX_NODES])},
        "others": populations[:, order[MAX_NODES:]].sum(1).tolist() if size > MAX_NODES else None,
        "sink": populations[:, size].tolist() if problem.sink_rate else None,
        "lost": populations[:, -1].tolist() if problem.config.network.loss else None,
    }
