"""The page of one training run, ended or not: its curves and diagnostics."""

import csv
from pathlib import Path
from typing import Any

from lightning_interventions.console import duration
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.stored import EditedFileError, reading
from lightning_interventions.experiments.train.config import TrainConfig
from lightning_interventions.experiments.train.formats import (
    MANIFEST,
    METRICS,
    RECORD,
    examples_noun,
    metrics_checksum,
    metrics_text,
)
from lightning_interventions.experiments.train.groups import model_name
from lightning_interventions.experiments.train.swept import NO_CALLBACKS, callback_names
from lightning_interventions.report.blocks import Block, Fold, Heading, Page, Table, Text, Verdict

from .figures import curves_along, figures
from .layers import layer_blocks
from .masks import mask_blocks


def page(folder: Path) -> Page:
    has_ended = (folder / RECORD.name).exists()
    run = MANIFEST.read(folder)
    if has_ended:
        manifest, run = run, RECORD.read(folder)
        if TrainConfig.identity_of(run["config"]) != TrainConfig.identity_of(manifest["config"]):
            raise InterventionError(f"{folder / RECORD.name} is from another run than {MANIFEST.name}: move it away.")
    config, rows = run["config"], read_metrics(folder, run.get("metrics_sha256"))
    layers = layer_blocks(run.get("diagnostics", {}).get("layer_history", []))
    blocks = [
        _verdict(run, rows),
        Text(_data_text(run["data"])),
        *figures(rows, bool(layers)),
        *mask_blocks(run.get("pruning")),
    ]
    if has_ended:
        blocks += [*layers, Heading("Details"), *_details(run)]
    parts = [config["method"]["name"], model_name(config)]
    if (callbacks := callback_names([run])[0]) != NO_CALLBACKS:
        parts.append(callbacks + (f" at {run['sparsity']:.1%} sparsity" if run.get("sparsity") else ""))
    title = f"{', '.join(map(str, parts))}, seed {config['seed']}, on {config['data']['name']}"
    return Page(title, blocks)


def _details(record: dict[str, Any]) -> list[Block]:
    diagnostics = [(name, value) for name, value in record["diagnostics"].items() if not isinstance(value, list)]
    flops = [(f"flops_{kind}", count) for kind, count in record.get("flops", {}).items()]
    costs = [("parameters", record["parameters"]), *flops, *record["counters"].items()]
    departures = [(sentence,) for sentence in record["protocol_violations"]]
    tables = {
        "Diagnostics": Table("diagnostics", ("diagnostic", "value"), diagnostics),
        "Costs": Table("counters", ("counter", "value"), costs, ("", ",")),
        "Departures from the protocol": Table("departures", ("departure",), departures),
    }
    return [Fold(title, [table]) for title, table in tables.items() if table.rows]


def _verdict(run: dict[str, Any], rows: list[dict[str, float]]) -> Verdict:
    epochs = run["config"]["epochs"]
    if "status" not in run:
        return Verdict(
            f"Not finished: {len(curves_along(rows, 'epoch')['train/loss'][0])} of {epochs} epochs are logged."
        )
    if run["status"] == "diverged":
        return Verdict(f"Diverged. {run['reason']}", "bad")
    splits = (("Test", "test"), ("Validation", "val"))
    results = [
        f"{name} accuracy {run[f'{key}_accuracy']:.4f} on {run['data'][f'{key}_images']:,} images."
        for name, key in splits
        if run.get(f"{key}_accuracy") is not None
    ]
    trained, kept = run.get("epochs_trained", epochs), run.get("kept_epoch", epochs)
    results.append(f"It trained for {trained} of {epochs} epochs, in {duration(run['wall_seconds'])}.")
    return Verdict(" ".join(results) + f" The results are those of epoch {kept}." * (kept != trained), "good")


def _data_text(data: dict[str, Any]) -> str:
    noun = examples_noun(data)
    text = f"{data['train_images']:,} training and {data['test_images']:,} test {noun}."
    if data["overlap"] is None:  # the first release did not look
        return text
    return f"{text} {data['split']} Test {noun} that are also training {noun}: {data['overlap']:,}."


def read_metrics(folder: Path, checksum: str | None) -> list[dict[str, float]]:
    """There is no `checksum` before a run ends, or in a record of version 1."""
    with reading(path := folder / METRICS):
        text = metrics_text(folder)
        if checksum and path.exists() and metrics_checksum(text) != checksum:
            raise EditedFileError(
                f"{path} was edited or damaged: it does not match {RECORD.name}. "
                "Restore it from a copy, or move it away for a page without curves."
            )
        if text and not text.startswith("step,epoch"):
            raise ValueError("its first columns are not step and epoch")
        lines = text.split("\n")[:-1]  # a run in progress may be part-way through its last line
        return [{column: float(value) for column, value in row.items() if value} for row in csv.DictReader(lines)]
