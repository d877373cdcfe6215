"""Estimates a panel's length from a few real steps."""

from collections.abc import Sequence
from dataclasses import replace

from lightning_interventions.experiments.common.checks import Config

from .grid import Position

TIMED_STEPS = 3


def estimate_seconds(configs: Sequence[Config], threads: int | None) -> tuple[float, str]:
    """The cells' total time, and the device timed. A process of its own does it, since this one must hold no card.

    That also fetches the data before parallel jobs ask for it.
    """
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as pool:
        seconds, device = pool.submit(_measure, configs, threads).result()
    return seconds, device


def _measure(configs: Sequence[Config], threads: int | None) -> tuple[float, str]:
    import torch

    from lightning_interventions.execution.path import choose_path
    from lightning_interventions.experiments.train.builders import build_classifier, build_rule
    from lightning_interventions.experiments.train.compile_and_capture import time_step
    from lightning_interventions.experiments.train.config import TrainConfig

    first = configs[0]
    typed = {
        id(config): TrainConfig.parse({key: config[key] for key in TrainConfig.model_fields}) for config in configs
    }
    hardware, datamodule = (
        typed[id(first)].hardware.claim(),
        typed[id(first)].data.datamodule(first["batch_size"], first["seed"]),
    )
    torch.set_num_threads(first["threads"] or threads or torch.get_num_threads())
    path = replace(choose_path(first["execution"], hardware.device, 0), compiled=False, cuda_graph=False)
    steps = first["epochs"] * len(datamodule.data.train) / first["batch_size"]
    a_layer: dict[str, float] = {}
    for config in sorted(configs, key=lambda config: config["depth"]):
        if (method := Position.of(config).method) not in a_layer:  # a step's time grows as the depth does
            classifier = build_classifier(typed[id(config)], build_rule(typed[id(config)]), datamodule)
            classifier.to(hardware.device).use(path, config["batch_size"])
            batch = classifier.to_memory_format(
                next(iter(datamodule.probe_batches(config["batch_size"], hardware.device)))
            )
            a_layer[method] = min(time_step(classifier, batch) for _ in range(TIMED_STEPS)) / config["depth"]
    return steps * sum(a_layer[Position.of(config).method] * config["depth"] for config in configs), str(hardware)
