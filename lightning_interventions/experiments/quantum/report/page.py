"""The page of a quantum task and its study."""

from pathlib import Path
from typing import Any, get_args

from lightning_interventions.experiments.quantum.config import Family
from lightning_interventions.experiments.quantum.results import BUDGETS, Results, ScoreName, StudyResult, read_results
from lightning_interventions.report.blocks import Block, Figure, Heading, Page, Table, Text, Verdict
from lightning_interventions.report.drawing import COLOURS, new_figure, series

from .text import about_calibration, about_network, about_task, study_table

EDGES_SHOWN = 12


def page(folder: Path) -> Page:
    stored = read_results(folder)
    curve, config = stored["task"]["curve"], stored["config"]
    blocks: list[Block] = [Verdict(about_task(stored)), Text(about_network(stored)), _curve_figure(stored)]
    if stored["calibration"]:
        blocks += [Heading("Calibrated contrast"), Text(about_calibration(stored["calibration"], config))]
    if study := stored["study"]:
        blocks += [Heading("Interventions"), Text(_conditions(config))]
        blocks += [_study_figure(study), study_table(study, config)]
        blocks += [Heading("What each one changed"), _changes(study, config["study.kind"])]
    settings = [(key, "null" if value is None else str(value)) for key, value in config.items()]
    blocks += [
        Heading("Success against time"),
        Table("curve", ("time", "success"), list(zip(curve["times"], curve["success"], strict=True)), ("g", ".6f")),
        Heading("Settings"),
        Table("settings", ("key", "value"), settings),
    ]
    return Page(f"Quantum network: {stored['task']['name']}", blocks)


def _conditions(config: dict[str, Any]) -> str:
    levels = ", ".join(f"{level:g}" for level in config["study.noise.schedule"])
    couplings, rates, dephasing, disorder = (
        config[f"study.challenge.{key}"] for key in ("coupling_scale", "rate_scale", "dephasing", "disorder")
    )
    return (
        f"Noisy is the success with dephasing of {levels} added in equal parts of the time; the noise family is tuned "
        f"on that same score. The challenge scales couplings by {couplings:g} and rates by {rates:g}, and adds "
        f"dephasing of {dephasing:g} and disorder of {disorder:g}. A budget limits how far the success can move, and "
        "says nothing of the direction."
    )


def _changes(study: StudyResult, kind: str) -> Table:
    link = " \N{RIGHTWARDS ARROW} " if kind == "rates" else "\N{EN DASH}"
    rows = []
    for each in study["candidates"]:
        parts = [link.join(edge) for edge in each["edges"][:EDGES_SHOWN]]
        if (more := len(each["edges"]) - EDGES_SHOWN) > 0:
            parts.append(f"and {more:,} more in quantum.json")
        parts += [f"{name} {strength:+z.4g}" for name, strength in each["strengths"].items()]
        rows.append((each["family"], each["setting"], ", ".join(parts)))
    return Table("changes", ("family", "setting", "edges in order of rank, or strengths"), rows)


def _curve_figure(stored: Results) -> Figure:
    task = stored["task"]
    figure, (axes,) = new_figure()
    axes.plot(task["curve"]["times"], task["curve"]["success"])
    axes.set(xlabel="time", ylabel="success", xlim=(0, task["time"]))
    caption = "The success if the task ended at each time."
    if stored["calibration"]:
        axes.axhline(0.5, color=COLOURS[-1], linestyle=":")
        caption += " The dotted line is the success on dephased inputs."
    return Figure("success", figure, caption)


def _study_figure(study: StudyResult) -> Figure:
    pruned, *candidates = study["candidates"]
    # One measure for all, since an exact distance and a bound do not compare.
    measure = next(name for name in BUDGETS if all(each["budget"][name] is not None for each in candidates))
    label = "half-diamond distance" if measure == "exact" else f"{measure} bound"
    figure, panels = new_figure(2, sharey=True)
    shown: tuple[ScoreName, ...] = ("success", "challenged")
    for axes, score in zip(panels, shown, strict=True):
        axes.axhline(study["intact"][score], color=COLOURS[-1], linestyle="--", linewidth=1, label="intact")
        axes.axhline(pruned[score], color=COLOURS[-1], linestyle=":", linewidth=1, label="pruned")
        for index, family in enumerate(get_args(Family)):
            if members := [each for each in candidates if each["family"] == family]:
                budgets, scores = [each["budget"][measure] for each in members], [each[score] for each in members]
                # Hollow and nested, since two families can reach the same network.
                look = series(index) | {"fillstyle": "none", "markersize": 12 - 4 * index}
                axes.plot(budgets, scores, linestyle="none", label=family, **look)
        axes.set(xlabel=label, title="before the challenge" if score == "success" else "after the challenge")
    panels[0].set(ylabel="success")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return Figure("interventions", figure, "Each point is one intervention on the pruned network.")
