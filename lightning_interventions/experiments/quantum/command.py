"""`interventions quantum`."""

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.command import Command, Outcome
from quantum_ext.errors import QuantumError

from .config import QuantumConfig
from .results import OUTPUT, RESULTS


def run(config: QuantumConfig) -> Outcome:
    try:
        return _run(config)
    except QuantumError as error:
        raise InterventionError(str(error)) from error


def _run(config: QuantumConfig) -> Outcome:
    import quantum_ext
    from lightning_interventions.experiments.common.identity import changes
    from lightning_interventions.experiments.common.provenance import source_revision
    from lightning_interventions.experiments.common.stored import reading
    from lightning_interventions.experiments.quantum.report.text import summary
    from lightning_interventions.experiments.quantum.report.units import Units

    from .problem import build_problem
    from .results import read_results
    from .run import compute_results
    from .study import Study

    # Both check their keys against the network, so a mistake leaves no folder behind.
    problem = build_problem(config)
    study = Study(problem, config.study, config.seed) if config.study.families else None
    identity = problem.config.identity() | {"network.sha256": problem.digest()}
    source = source_revision(packages=[quantum_ext])
    with OUTPUT.open_folder(config.folder(f"quantum-{config.task}", identity), fresh=config.fresh) as folder:
        if earlier := folder.read_json(RESULTS):
            folder.require_same(changes(earlier["config"], identity))
            folder.require_same_source(earlier.get("source"), source, config.resume)
        else:
            folder.write_json(RESULTS, {"config": identity, "source": source, **compute_results(problem, study)})
        results = read_results(folder.path)
        with reading(folder.path / RESULTS.name):
            print(f"{summary(results)}\n", flush=True)
        print(f"Report    {OUTPUT.write_report(folder)}")
    success = results["task"]["success"]
    detail = f"success {success:.6f} in {folder.path.name}"
    return Outcome("finished", detail, {"success": success}, Units.of(identity).of_keys())


COMMAND = Command(OUTPUT, "run a task or a study on a quantum stochastic network", QuantumConfig, run)
