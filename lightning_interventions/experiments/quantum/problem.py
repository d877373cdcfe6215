"""The network and the task that a config describes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from quantum_ext import ConversionTask, NamedNetwork, Network, PhaseTask, Task, TransportTask, read_network, with_sink


@dataclass(frozen=True)
class Subject:
    declared: Network
    """As the user gave it, with no sink."""
    nodes: tuple[str, ...]
    source: int
    target: int
    sink_rate: float
    task: Task

    @cached_property
    def network(self) -> Network:
        return self.drained(self.declared)

    def drained(self, network: Network) -> Network:
        return with_sink(network, self.target, self.sink_rate) if self.sink_rate else network

    def digest(self) -> str:
        """Of the values, so that a file may move or be saved again."""
        digest = hashlib.sha256(repr((self.nodes, float(self.declared.hbar))).encode())
        for name in ("couplings", "mask", "rates", "dephasing", "energies"):
            digest.update(getattr(self.declared, name) + 0.0)  # which makes -0.0 into 0.0
        return digest.hexdigest()


def build_subject(config: Config) -> Subject:
    named = _named_network(config["network"], config["seed"])
    network, time = named.network, config["time"]
    source = 0 if config["source"] is None else named.number(config["source"])
    target = network.size - 1 if config["target"] is None else named.number(config["target"])
    sink_rate = config["sink_rate"] if config["task"] == "transport" else 0
    if config["task"] == "transport":
        task: Task = TransportTask(time, source, network.size if sink_rate else target)
    elif source == target:
        raise InterventionError(f"The source and the target are both {named.nodes[source]!r}: this task needs two.")
    else:
        task = (PhaseTask if config["task"] == "phase" else ConversionTask)(time, (source, target))
    return Subject(network, named.nodes, source, target, sink_rate, task)


def _named_network(keys: Config, seed: int) -> NamedNetwork:
    if "file" in keys:
        network, nodes = read_network(keys["file"])
        return NamedNetwork(network.replace(dephasing=keys["dephasing"]) if "dephasing" in keys else network, nodes)
    weights = _weights(keys["shape"], keys["size"], seed)
    network = Network(keys["coupling"] * weights, keys["rate"] * weights, keys["dephasing"])
    return NamedNetwork(network, tuple(map(str, range(network.size))))


def _weights(shape: str, size: int, seed: int) -> np.ndarray:
    upper = np.zeros((size, size)) if shape == "star" else np.eye(size, k=1)
    if shape == "star":
        upper[0, 1:] = 1
    elif shape == "ring":
        upper[0, -1] = 1
    elif shape == "complete":
        upper = np.triu(np.ones((size, size)), 1)
    elif shape == "random":
        # The chain keeps it connected, and the chords bring the mean degree to about four.
        random = np.random.default_rng(seed)
        upper += np.triu(random.random((size, size)) < 2 / size, 2)
        upper[upper != 0] = random.uniform(0.5, 1.5, np.count_nonzero(upper))
    return upper + upper.T
