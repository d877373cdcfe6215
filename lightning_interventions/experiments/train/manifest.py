"""What a run is made of: fixed at its first start, and carried through every resume."""

from dataclasses import asdict
from typing import Any

import torch

from lightning_interventions.console import logger
from lightning_interventions.data.images import ImageData
from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.path import choose_path
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.experiments.common.provenance import source_revision, versions
from lightning_interventions.models.resnet import activations_per_image
from lightning_interventions.rules.base import Rule
from lightning_interventions.strategy.devices.hardware import Hardware


def new_manifest(
    config: Config, data: ImageData, hardware: Hardware, rule: Rule, callbacks: list[Any]
) -> dict[str, Any]:
    cells = activations_per_image(config["depth"], data.size) * len(data.train) * config["epochs"]
    path = choose_path(config["execution"], hardware.device, cells * rule.elementwise_cost)
    processes = 1 if hardware.gpus else config["hardware"]["devices"]
    return {
        "config": config,
        "data": {
            "fingerprint": data.fingerprint,
            "train_images": len(data.train),
            "test_images": len(data.test),
            "classes": data.classes,
        },
        "execution": asdict(path),
        "threads": config["threads"] or max(torch.get_num_threads() // processes, 1),
        "hardware": hardware.record(),
        "source": source_revision([rule, *callbacks]),
        "versions": versions(),
        "resumes": [],
    }


def resumed_manifest(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The first start's manifest, with this start added to its `resumes`."""
    before, after = earlier["hardware"], now["hardware"]
    if before["device"] != after["device"]:
        raise InterventionError(
            f"The run began on {before['device']} and cannot go on exactly on {after['device']}: "
            "resume it there, or add fresh=true to start again."
        )
    for what, was, is_now in (
        ("device", _model(before), _model(after)),
        ("torch", earlier["versions"]["torch"], now["versions"]["torch"]),
    ):
        if was != is_now:
            logger.info(f"This resume cannot be exact: the {what} was {was}, and is {is_now}.")
    start = {key: now[key] for key in ("hardware", "source", "versions")}
    return earlier | {"resumes": [*earlier["resumes"], start]}


def _model(hardware: dict[str, Any]) -> str:
    return ", ".join(card["name"] for card in hardware["cards"]) or hardware["processor"]
