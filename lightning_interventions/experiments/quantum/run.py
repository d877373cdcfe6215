"""From a config to quantum.json."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from lightning_interventions import __version__
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common import checks
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.own_folder import is_finished, require_own, result_folder, start_afresh
from lightning_interventions.experiments.quantum.report.text import FORMAT_VERSION, RESULTS
from lightning_interventions.files import lock_folder, write_json
from quantum_ext import Calibration, QuantumError, conversion_contrast, phase_success
from quantum_ext.tasks.definitions import Classification

from .config import with_defaults
from .study import Study, edge_counts
from .subject import Subject, build_subject


def run_quantum(config: Config) -> Path:
    """Returns the folder of the results."""
    try:
        return _run(with_defaults(config))
    except QuantumError as error:
        raise InterventionError(str(error)) from error


def _run(config: Config) -> Path:
    subject = build_subject(config)
    study = Study(subject, config["study"], config["seed"]) if config["study"]["families"] else None
    keys = checks.keys_apart_from(config, ("runs", "out", "fresh", "network.file")) | {
        "network.sha256": subject.digest()
    }
    folder = result_folder(config, f"quantum-{config['task']}", keys)
    require_own(folder, RESULTS)
    with lock_folder(folder):
        if config["fresh"] and (folder / RESULTS).exists():
            start_afresh(folder, [RESULTS])
        if is_finished(folder, RESULTS, FORMAT_VERSION, keys):
            return folder
        results = {
            "format_version": FORMAT_VERSION,
            "config": keys,
            "versions": {"lightning-interventions": __version__} | {name: version(name) for name in ("numpy", "scipy")},
            "network": _network(subject, config),
            "task": (task := _task(subject, config)),
            "calibration": _calibration(subject, task["success"], config),
            "study": study.results() if study else None,
        }
        write_json(folder / RESULTS, results)
    return folder


def _network(subject: Subject, config: Config) -> dict[str, Any]:
    keys = config["network"]
    return {
        "name": Path(keys["file"]).name if "file" in keys else keys["shape"],
        "nodes": subject.nodes,
        **edge_counts(subject.declared),
        "on_markov_boundary": subject.declared.on_markov_boundary,
    }


def _task(subject: Subject, config: Config) -> dict[str, Any]:
    times = np.linspace(0, config["time"], config["points"])
    curve = subject.task.curve(subject.network, times).tolist()
    return {
        "name": config["task"],
        "time": config["time"],
        "source": subject.nodes[subject.source],
        "target": subject.nodes[subject.target],
        "sink_rate": subject.sink_rate,
        "success": curve[-1],
        "closed_form": _closed_form(subject, config),
        "curve": {"times": times.tolist(), "success": curve},
    }


def _closed_form(subject: Subject, config: Config) -> float | None:
    network, time = subject.network, config["time"]
    if config["task"] == "transport" or network.size != 2 or network.rates.any() or np.ptp(network.energies):
        return None
    gamma, omega = network.dephasing.mean(), 2 * network.hamiltonian[0, 1] / network.hbar
    if config["task"] == "phase":
        return phase_success(gamma=gamma, time=time)
    return 0.5 + conversion_contrast(omega=omega, gamma=gamma, time=time)


def _calibration(subject: Subject, success: float, config: Config) -> dict[str, Any] | None:
    if not isinstance(task := subject.task, Classification):
        return None
    keys, contrast = dict(config["calibration"]), success - task.offset
    shots = keys.pop("shots")
    calibration = Calibration(**keys)
    return {
        "contrast": contrast,
        "systematic": calibration.systematic,
        "shots_needed": calibration.shots_needed(contrast),
        "shots": shots,
        **calibration.simulate(task, subject.network, shots, seed=config["seed"])._asdict(),
    }
