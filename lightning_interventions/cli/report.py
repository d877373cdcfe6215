"""`interventions report`."""

import argparse
from pathlib import Path


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "interventions report", description="Writes report.html, figures/ and tables/ in a folder of results."
    )
    parser.add_argument("folder", type=Path, help="of a run, sweep, panel, study, quantum task or repair")
    folder = parser.parse_args(arguments).folder.expanduser()
    from lightning_interventions.report.folder import page_module, write_report

    if page_module(folder) == "panel.report.page":  # its records may have changed since the last verdict
        from lightning_interventions.experiments.panel.gate import write_gate

        write_gate(folder)
    print(f"Report    {write_report(folder)}")
