"""The page of one training run, ended or not: its curves and diagnostics."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from lightning_interventions.console import duration
from lightning_interventions.errors import InterventionError
from lightning_interventions.report.blocks import Block, Figure, Heading, Page, Table, Text, Verdict
from lightning_interventions.report.drawing import literal, new_figure

from .config import TrainConfig
from .formats import MANIFEST, METRICS, RECORD

Curve = tuple[list[float], list[float]]
# Each figure's name, its caption, its horizontal axis, and the columns of metrics.csv that it draws.
FIGURES = (
    ("training", "Means over each epoch's batches.", "epoch", ("train/loss", "train/accuracy", "lr")),
    (
        "alignment",
        "Cosines: of the rule's gradient with the exact one, and of the feedback weights with the forward ones.",
        "step",
        ("diagnostics/alignment", "diagnostics/feedback_cosine"),
    ),
    (
        "invariants",
        "Dynamic innovation's invariants at each audited step.",
        "step",
        ("diagnostics/instruction_error", "diagnostics/traffic_ratio", "diagnostics/soma_slope"),
    ),
)
MAX_PANELS = 3


def page(folder: Path) -> Page:
    has_ended = (folder / RECORD.name).exists()
    run = MANIFEST.read(folder)
    if has_ended:
        manifest, run = run, RECORD.read(folder)
        if TrainConfig.identity_of(run["config"]) != TrainConfig.identity_of(manifest["config"]):
            raise InterventionError(f"{folder / RECORD.name} is from another run than {MANIFEST.name}: move it away.")
    config, rows = run["config"], _rows(folder / METRICS)
    blocks = [_verdict(run, rows), Text(_data_text(run["data"])), *_figures(rows)]
    if has_ended:
        diagnostics = [(name, value) for name, value in run["diagnostics"].items() if not isinstance(value, list)]
        blocks += [Heading("Diagnostics"), Table("diagnostics", ("diagnostic", "value"), diagnostics)]
        blocks += [Heading("Costs"), Table("counters", ("counter", "value"), list(run["counters"].items()), ("", ","))]
        if departures := [(sentence,) for sentence in run["protocol_violations"]]:
            blocks += [Heading("Departures from the protocol"), Table("departures", ("departure",), departures)]
    title = f"{config['method']['name']}, ResNet-{config['depth']}, seed {config['seed']}, on {config['data']['name']}"
    return Page(title, blocks)


def _verdict(run: dict[str, Any], rows: list[dict[str, str]]) -> Verdict:
    epochs = run["config"]["epochs"]
    if "status" not in run:
        return Verdict(f"Not finished: {len(_curves(rows, 'epoch')['train/loss'][0])} of {epochs} epochs are logged.")
    if run["status"] == "diverged":
        return Verdict(f"Diverged. {run['reason']}", "bad")
    tested = f"Test accuracy {run['test_accuracy']:.4f} on {run['data']['test_images']:,} images"
    return Verdict(f"{tested}, after {epochs} epochs and {duration(run['wall_seconds'])}.", "good")


def _data_text(data: dict[str, Any]) -> str:
    text = f"{data['train_images']:,} training and {data['test_images']:,} test images."
    if data["overlap"] is None:  # the first release did not look
        return text
    return f"{text} {data['split']} Test images that are also training images: {data['overlap']:,}."


def _rows(path: Path) -> list[dict[str, str]]:
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    return list(csv.DictReader(text.split("\n")[:-1]))  # a run in progress may be part-way through its last line


def _curves(rows: list[dict[str, str]], axis: str) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(lambda: ([], []))
    for row in rows:
        for column, value in row.items():
            if value and row.get(axis):
                curves[column][0].append(float(row[axis]) + 1)
                curves[column][1].append(float(value))
    return curves


def _figures(rows: list[dict[str, str]]) -> list[Block]:
    curves = {axis: _curves(rows, axis) for axis in ("epoch", "step")}
    logged = [column for column in curves["step"] if column.startswith("interventions/")]
    interventions = [
        (
            f"interventions-{start // MAX_PANELS + 1}",
            "As the callbacks logged them.",
            "step",
            logged[start:][:MAX_PANELS],
        )
        for start in range(0, len(logged), MAX_PANELS)
    ]
    blocks: list[Block] = []
    for name, caption, axis, wanted in (*FIGURES, *interventions):
        if columns := [column for column in wanted if curves[axis][column][0]]:
            figure, panels = new_figure(len(columns))
            for axes, column in zip(panels, columns, strict=True):
                places, values = curves[axis][column]
                axes.plot(places, values, marker="." if len(values) < 50 else None)
                axes.set(xlabel=axis, title=literal(column.partition("/")[2].replace("_", " ") or column))
                axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
                if (column == "lr" or name == "invariants") and min(values) > 0:
                    axes.set_yscale("log")
            blocks.append(Figure(name, figure, caption))
    return blocks
