"""`interventions report`."""

import argparse

from lightning_interventions.experiments.reporting import write_report

PURPOSE = "write the HTML page and figures of any folder of results"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "interventions report", description="Writes report.html, figures/ and tables/ in a folder of results."
    )
    parser.add_argument("folder", help="of a run, sweep, panel, study, quantum task, repair or controller comparison")
    parser.add_argument("--out", metavar="DIR", help="write them in this folder instead")
    options = parser.parse_args(arguments)
    print(f"Report    {write_report(options.folder, options.out)}")
    return 0
