"""A sweep's numbers as a table, with a row for each job."""

from lightning_interventions.report.blocks import Table

from .results import Results


def number_names(results: Results) -> list[str]:
    return list(dict.fromkeys(name for job in results["jobs"] for name in job["numbers"]))


def label(results: Results, name: str) -> str:
    return f"{name} ({unit})" if (unit := results["units"].get(name)) else name


def numbers_table(results: Results) -> Table:
    keys, names = results["keys"], number_names(results)
    rows = [[*map(job["settings"].get, keys), *map(job["numbers"].get, names)] for job in results["jobs"]]
    header = [label(results, name) for name in (*keys, *names)]
    return Table("sweep", header, rows, [".12g"] * len(keys) + [".6g"] * len(names))
