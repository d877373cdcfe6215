"""`interventions quantum`."""

from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.quantum.config import check_quantum
from lightning_interventions.experiments.sweep.job import Outcome

from .hydra_app import run_with_hydra


def main(arguments: list[str]) -> None:
    run_with_hydra("quantum", arguments, check_quantum, _run)


def _run(config: Config) -> Outcome:
    from lightning_interventions.experiments.quantum.report.text import read_results, summary
    from lightning_interventions.experiments.quantum.run import run_quantum
    from lightning_interventions.report.folder import write_report

    results = read_results(folder := run_quantum(config))
    print(f"{summary(results)}\n", flush=True)
    print(f"Report    {write_report(folder)}")
    return Outcome("finished", f"success {results['task']['success']:.6f} in {folder.name}")
