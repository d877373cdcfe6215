"""`interventions gate`."""

import argparse
import json
from pathlib import Path

PURPOSE = "judge a panel's records"


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "interventions gate",
        description="Judges a panel from its records, and writes nothing.",
        epilog="Exit status: 0 pass, 1 fail, 2 error, 3 incomplete, 4 an exploratory panel that meets the criteria.",
    )
    parser.add_argument("folder", type=Path, help="of a panel, or of a sweep of training runs")
    parser.add_argument("--json", action="store_true", help="print JSON instead of the table")
    options = parser.parse_args(arguments)
    from lightning_interventions.experiments.panel.gate import EXIT_STATUSES, judge
    from lightning_interventions.experiments.panel.report.gate_text import gate_text

    result = judge(options.folder.expanduser())
    print(json.dumps(result, indent=2) if options.json else gate_text(result))
    return EXIT_STATUSES[result["verdict"]]
