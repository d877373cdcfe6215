"""Draws the training curves of several runs in one SVG figure."""

import argparse
from pathlib import Path

from lightning_interventions.experiments.train.formats import RECORD
from lightning_interventions.experiments.train.report.figures import curves_along
from lightning_interventions.experiments.train.report.page import read_metrics
from lightning_interventions.report.drawing import add_legend, looks, new_figure, rendered, style

# Each panel's column of metrics.csv, its horizontal axis and its title.
PANELS = (
    ("train/loss", "epoch", "training loss"),
    ("train/accuracy", "epoch", "training accuracy"),
    ("diagnostics/alignment", "step", "alignment"),
    ("diagnostics/feedback_cosine", "step", "feedback cosine"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="the folders of finished runs")
    parser.add_argument("--out", type=Path, default=Path("curves.svg"))
    arguments = parser.parse_args()
    with style():
        figure, panels = new_figure(len(PANELS), columns=2)
        handles = {}
        for folder, look in zip(arguments.runs, looks(len(arguments.runs)), strict=True):
            record = RECORD.read(folder)
            rows = read_metrics(folder, record.get("metrics_sha256"))
            per_epoch = {"epoch": 1, "step": record["counters"]["batches"] / record["epochs_trained"]}
            curves = {axis: curves_along(rows, axis) for axis in per_epoch}
            for axes, (column, axis, title) in zip(panels, PANELS, strict=True):
                places, values = curves[axis][column]
                (line,) = axes.plot([place / per_epoch[axis] for place in places], values, color=look["color"], lw=1)
                axes.set(xlabel="epoch", title=title)
            handles[f"{record['method']}, {record['model']}"] = line
        panels[0].set_yscale("log")
        add_legend(figure, handles)
        arguments.out.write_bytes(rendered(figure)["svg"])


if __name__ == "__main__":
    main()
