"""The figure and the table of a task's populations."""

import numpy as np

from lightning_interventions.experiments.quantum.results import Populations, Results
from lightning_interventions.report.blocks import Figure, Table
from lightning_interventions.report.drawing import COLOURS, literal, new_figure

from .units import Units

NAME_LENGTH = 24


def populations_figure(stored: Results, populations: Populations) -> Figure:
    task, nodes = stored["task"], populations["nodes"]
    times, ends = task["curve"]["times"], (task["source"], task["target"])
    shown = sorted(nodes, key=lambda name: (name not in ends, -max(nodes[name])))[: len(COLOURS)]
    rest = [values for name, values in nodes.items() if name not in shown]
    rest += [populations["others"]] if populations["others"] else []
    figure, (axes,) = new_figure()
    for name in filter(shown.__contains__, nodes):
        axes.plot(times, nodes[name], linewidth=1, label=literal(f"node {name[:NAME_LENGTH]}"))
    totals = {
        "other nodes": np.sum(rest, 0) if rest else None,
        "sink": populations["sink"],
        "lost": populations["lost"],
    }
    for (label, values), dashes in zip(totals.items(), (":", "-", "--"), strict=True):
        if values is not None:
            axes.plot(times, values, color="black", linestyle=dashes, label=label)
    axes.set(xlabel=Units.of(stored["config"]).time_label, ylabel="population", xlim=(0, task["time"]))
    figure.legend(loc="outside right upper")
    start = "from the source" if task["name"] == "transport" else "from the first of the task's two inputs"
    return Figure("populations", figure, f"The probability of being on each node, {start}.")


def populations_table(stored: Results, populations: Populations) -> Table:
    columns = {f"node {name}": values for name, values in populations["nodes"].items()}
    totals = {"other nodes": populations["others"], "sink": populations["sink"], "lost": populations["lost"]}
    columns |= {name: values for name, values in totals.items() if values}
    rows = list(zip(stored["task"]["curve"]["times"], *columns.values(), strict=True))
    return Table("populations", (Units.of(stored["config"]).time_label, *columns), rows, ("g", *[".4f"] * len(columns)))
