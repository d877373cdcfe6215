"""A repaired machine as a Graphviz graph, with its changes marked."""

from collections.abc import Iterator
from typing import Any

from lightning_interventions.experiments.common.stored import Content
from lightning_interventions.experiments.repair.report.text import shown

MAX_DRAWN_CANDIDATES = 3
COLOURS = {
    "corrected": "#D55E00",
    "filled": "#009E73",
    "disputed": "#CC79A7",
    "open": "#0072B2",
    "unproved": "#777777",
    "likely": "#E69F00",
    "doubted": "#CC79A7",
}
LEGEND = "orange: corrected (dotted: as declared)   green: filled   dashed: candidates, disputed (pink) or open (blue)"
_ESCAPES = {**dict.fromkeys(range(32), " "), ord("\n"): r"\n", ord("\\"): r"\\", ord('"'): r"\"", ord("&"): "&amp;"}


def as_dot(account: Content) -> str:
    by_state: dict[str, list[Content]] = {}
    for row in account["rows"]:
        by_state.setdefault(row["state"], []).append(row)
    nodes = {state: f"n{number}" for number, state in enumerate(by_state)}
    lines = [f"graph {_attributes(rankdir='LR', label=LEGEND)}", f"node {_attributes(shape='box', style='rounded')}"]
    for state, rows in by_state.items():
        observations = [row for row in rows if "observer" in row]
        colour = next(
            (COLOURS[status] for status in COLOURS if any(row["status"] == status for row in observations)), None
        )
        label = "\n".join([state, *map(_observation, observations)])
        lines.append(f"{nodes[state]} {_attributes(label=label, color=colour, penwidth=colour and 2)}")
        for number, row in enumerate(row for row in rows if "action" in row):
            lines += _edges(row, nodes, f"{nodes[state]}_{number}")
    return "digraph machine {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def row_styles(account: Content) -> dict[int, str]:
    """The attributes that mark each changed or unsettled row of a machine that came as DOT."""
    statuses = (row["status"] for row in account["rows"])
    return {row: f', color="{COLOURS[each]}", class={each}' for row, each in enumerate(statuses) if each in COLOURS}


def _observation(row: Content) -> str:
    notes = {"corrected": f" (was {shown(row['declared'])})", "filled": " (filled)"}
    return f"{row['observer']} = {shown(row['value'])}{notes.get(row['status'], '')}"


def _edges(row: Content, nodes: dict[str, str], spare_node: str) -> Iterator[str]:
    def edge(target: str, label: str, **style: Any) -> str:
        return f"{nodes[row['state']]} -> {target} {_attributes(label=label, color=colour, fontcolor=colour, **style)}"

    action, colour = row["action"], COLOURS.get(row["status"])
    if row["value"] is not None:
        yield edge(
            nodes[shown(row["value"])], f"{action} ({row['status']})" if colour else action, penwidth=colour and 2
        )
        if row["status"] == "corrected":
            yield edge(nodes[shown(row["declared"])], f"{action} (was)", style="dotted")
    elif row["status"] != "unproved" and len(row["candidates"]) <= MAX_DRAWN_CANDIDATES:
        yield from (edge(nodes[shown(candidate)], f"{action}?", style="dashed") for candidate in row["candidates"])
    else:
        label = "unproved" if row["status"] == "unproved" else f"{len(row['candidates'])} candidates"
        yield f"{spare_node} {_attributes(label=label, shape='plain', fontcolor=colour)}"
        yield edge(spare_node, f"{action}?", style="dashed")


def _attributes(**values: Any) -> str:
    quoted = (f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items() if value is not None)
    return f"[{', '.join(quoted)}]"
