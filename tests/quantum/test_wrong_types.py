"""Whatever is passed in the wrong place gives a QuantumError."""

import numpy as np
import pytest

import quantum_ext as q

NETWORK, TASK = q.Network([[0, 1], [1, 0]], dephasing=0.1), q.ConversionTask(1)
SCHEDULE, WAIT = q.Schedule([(1, NETWORK)]), q.Interval(NETWORK, 1)
EXPERIMENT = q.Experiment(0, [WAIT])
CHANGE = q.prune(NETWORK, 1, time=1)
CALLS = [
    (q.prune, {"network": NETWORK, "count": 1, "time": 1, "kind": "couplings"}),
    (q.regrow, {"network": CHANGE.network, "count": 1, "task": TASK, "permitted": NETWORK, "kind": "couplings"}),
    (q.modulate, {"network": NETWORK, "control": NETWORK, "strength": 1, "time": 1}),
    (q.challenge, {"network": NETWORK, "time": 1, "coupling_scale": 1, "dephasing": 0, "disorder": 0, "seed": 0}),
    (q.adapt, {"network": NETWORK, "task": TASK, "controls": [NETWORK], "noise": [0], "limit": 1, "steps": 1}),
    (q.noisy_success, {"network": NETWORK, "task": TASK, "noise": [0]}),
    (q.task_gradient, {"network": NETWORK, "task": TASK}),
    (q.with_sink, {"network": NETWORK, "node": 0, "rate": 1}),
    (q.Budget, {"before": NETWORK, "after": NETWORK, "time": 1}),
    (q.experiment_bound, {"first": EXPERIMENT, "second": EXPERIMENT, "method": "exact"}),
    (q.component_bound, {"first": NETWORK, "second": NETWORK, "time": 1}),
    (q.diamond_distance, {"first": NETWORK, "second": NETWORK, "time": 1}),
    (q.total_variation, {"first": {0: 1}, "second": {0: 1}}),
    (q.Interval, {"network": NETWORK, "time": 1}),
    (q.Experiment, {"state": 0, "steps": [WAIT], "reference": 1, "size": 2}),
    (q.Schedule, {"segments": [(1, NETWORK)], "resolution": 1}),
    (q.Drive, {"base": NETWORK, "terms": [(np.cos, NETWORK)]}),
    (q.Network.from_edges, {"edges": [(0, 1)], "size": 2}),
    (q.Instrument.classical, {"matrices": {0: np.eye(2)}}),
    (NETWORK.replace(couplings=None).classical_chain().histories, {"start": 0, "steps": []}),
    (TASK.success, {"network": NETWORK}),
    (q.TransportTask(1).success, {"network": NETWORK}),
    (q.Calibration().simulate, {"task": TASK, "network": NETWORK, "shots": 1, "seed": 0}),
]
WRONG = [SCHEDULE, q.Drive(NETWORK, []), CHANGE, q.NamedNetwork(NETWORK, ("a", "b")), "ring.csv", {0: "x"}, object()]


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=[function.__qualname__ for function, _ in CALLS])
def test_each_argument_in_turn(function, arguments):
    function(**arguments)
    takes_schedules = function.__name__ in ("success", "simulate", "component_bound", "diamond_distance")
    for name in arguments:
        for wrong in WRONG[takes_schedules:]:
            with pytest.raises(q.QuantumError):
                function(**arguments | {name: wrong})


def test_the_error_names_the_way_out():
    with pytest.raises(q.QuantumError, match="not a Schedule; change the network of each segment"):
        q.prune(SCHEDULE, 1, time=1)
    with pytest.raises(q.QuantumError, match=r"not Change; pass its \.network"):
        TASK.success(CHANGE)
