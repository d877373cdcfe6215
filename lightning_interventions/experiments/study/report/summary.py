"""What `interventions study` prints when it ends."""

from pathlib import Path
from textwrap import fill

from lightning_interventions.experiments.study.results import Record
from lightning_interventions.report.tables import as_text

from .stored_study import Study
from .tables import accuracy_table, matched_table
from .verdicts import verdicts

WIDTH = 110


def summary(results: Record, folder: Path) -> str:
    study = Study(results)
    table = accuracy_table(study, study.leaders)
    chosen = " Each family's best setting under combined stress is shown." * (len(study.leaders) < len(study.settings))
    sentences = [table.caption + chosen, *(verdict.text for verdict in verdicts(study, ("acute.combined",)))]
    tables = [as_text(each) for each in (table, matched_table(study)) if each.rows]
    return "\n\n".join([*tables, *(fill(text, WIDTH) for text in sentences), f"Report    {folder / 'report.html'}"])
