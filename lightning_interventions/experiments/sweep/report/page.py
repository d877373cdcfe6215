"""The page of a sweep: each of its numbers against the swept key."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from lightning_interventions.console import counted
from lightning_interventions.report.blocks import Block, Figure, Page, Verdict
from lightning_interventions.report.drawing import literal, new_figure, series

from .results import RESULTS, Results, Setting
from .table import label, number_names, numbers_table

REPEAT = "seed"
MAX_LEGEND = 14
# Values that span this ratio get a logarithmic axis, unless they are evenly spread.
LOG_RATIO = 30


def page(folder: Path) -> Page:
    results = cast(Results, RESULTS.read(folder))
    blocks: list[Block] = []
    if missing := sum(not job["numbers"] for job in results["jobs"]):
        blocks.append(Verdict(f"{missing:,} of {counted(len(results['jobs']), 'job')} gave no result.", "bad"))
    if results["keys"]:
        blocks += [_figure(results, name, index) for index, name in enumerate(number_names(results), 1)]
    return Page(f"Sweep of {', '.join(results['keys']) or 'one job'}", [*blocks, numbers_table(results)])


def _values(results: Results, key: str) -> list[Setting]:
    return list(dict.fromkeys(job["settings"][key] for job in results["jobs"]))


def _are_numbers(values: list[Setting]) -> bool:
    return not any(isinstance(value, str) for value in values)


def _axis_key(results: Results) -> str:
    """The numeric key with the most values. A seed only repeats a job, so it comes last."""
    values = {key: _values(results, key) for key in results["keys"]}
    return max(values, key=lambda key: (key != REPEAT, _are_numbers(values[key]), len(values[key])))


def _figure(results: Results, name: str, index: int) -> Figure:
    key = _axis_key(results)
    others, values = [each for each in results["keys"] if each not in (key, REPEAT)], _values(results, key)
    is_numeric = _are_numbers(values)
    places: dict[Setting, Any] = {value: value if is_numeric else place for place, value in enumerate(values)}
    lines: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for job in results["jobs"]:
        if (number := job["numbers"].get(name)) is not None:
            line = ", ".join(f"{each}={job['settings'][each]}" for each in others)
            lines[line][places[job["settings"][key]]].append(number)
    figure, (axes,) = new_figure()
    for number, (line, points) in enumerate(lines.items()):
        ordered, look = sorted(points), series(number)
        means = [fmean(points[place]) for place in ordered]
        axes.plot(ordered, means, linestyle="-" if is_numeric else "none", label=literal(line), **look)
        if repeats := [(place, each) for place in ordered if len(points[place]) > 1 for each in points[place]]:
            axes.plot(*zip(*repeats, strict=True), linestyle="none", alpha=0.3, **look)
    if is_numeric:
        _choose_scale(axes, sorted(places.values()))
    else:
        axes.set_xticks(range(len(values)), [literal(str(value)) for value in values])
    axes.set(xlabel=literal(label(results, key)), ylabel=literal(label(results, name)))
    caption = f"The {name} against {key}."
    if REPEAT in results["keys"] and key != REPEAT:
        caption += " Faint points are single seeds, and solid ones their mean."
    if len(lines) > MAX_LEGEND:
        caption += f" There is a line for each value of {' and '.join(others)}; the table tells them apart."
    elif others and lines:
        figure.legend(loc="outside upper center", ncols=max(1, 70 // (8 + max(map(len, lines)))))
    return Figure(f"sweep-{index}", figure, caption)


def _choose_scale(axes: Any, values: list[float]) -> None:
    positive = [value for value in values if value > 0]
    if values[0] < 0 or len(positive) < 2 or positive[-1] < LOG_RATIO * positive[0]:
        return
    if positive[(len(positive) - 1) // 2] < positive[-1] / 4:
        # A logarithmic axis has no place for 0, so this one is linear below the least positive value.
        axes.set_xscale("log") if values[0] else axes.set_xscale("symlog", linthresh=positive[0])
