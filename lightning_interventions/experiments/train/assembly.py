"""Builds a run's parts from its config."""

import inspect
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch.nn import functional

from lightning_interventions import data as sources
from lightning_interventions.data.datamodule import ImageDataModule
from lightning_interventions.data.images import ImageData
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.models.classifier import Classifier, Recipe
from lightning_interventions.models.resnet import ResNet
from lightning_interventions.reproducibility.preserve import preserve_state
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.conversion import convert
from lightning_interventions.rules.dynamic import DynamicInnovation
from lightning_interventions.strategy.devices.hardware import Hardware, claim_hardware

from .config import device_policy


def build(key: str, node: Any, **arguments: Any) -> Any:
    """The object that `node` describes with Hydra's `_target_`. `key` names it in errors."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise InterventionError(f"{key} must have a _target_ that names a class, not be {node!r}.")
    try:
        return instantiate(node, _partial_=True, _convert_="all")(**arguments)
    except InstantiationException as error:
        raise InterventionError(f"{key}: cannot import {node['_target_']}; is its folder on PYTHONPATH?") from error
    except (TypeError, ValueError, ImportError) as error:
        raise InterventionError(f"{key}: {' '.join(str(error).split())}") from error


def build_group(config: Config, group: str, **arguments: Any) -> list[Any]:
    return [build(f"{group}.{name}", node, **arguments) for name, node in (config.get(group) or {}).items()]


def build_hardware(config: Config) -> Hardware:
    settings = config["hardware"]
    return claim_hardware(device_policy(settings) or settings["kind"], settings["devices"])


def build_data(config: Config, images_key: str | None = None) -> ImageDataModule:
    options = dict(config["data"])
    augment = options.pop("augment")
    images = _load_images(**options) if images_key is None else _kept_images(images_key, **options)
    return ImageDataModule(images, config["batch_size"], config["seed"], augment)


@lru_cache(maxsize=1)
def _kept_images(key: str, /, **options: Any) -> ImageData:
    return _load_images(**options)


def _load_images(name: str, **options: Any) -> ImageData:
    load = getattr(sources, f"load_{name}")
    if "root" in options:
        options["root"] = Path(options["root"]).expanduser()
    try:
        inspect.signature(load).bind(**options)
    except TypeError as error:
        raise InterventionError(f"data={name} {error}.") from error
    return load(**options)


def build_classifier(config: Config, rule: Rule, datamodule: ImageDataModule) -> Classifier:
    data, seed = datamodule.data, config["seed"]
    network = convert(ResNet(config["depth"], len(data.classes), data.channels, seed), rule, seed=seed)
    # A rule sizes and calibrates itself on its first pass. Making that pass here, on the CPU and the plain
    # path, gives every device and path the same start.
    examples = max(config["batch_size"], rule.predictor_examples) if isinstance(rule, DynamicInnovation) else 2
    probe = datamodule.probe_batches(examples, torch.device("cpu"))
    images, labels = next(iter(replace(probe, batch_size=examples)))
    with preserve_state(network):
        (
            functional.cross_entropy(network(images.contiguous()), labels, reduction="sum") / config["batch_size"]
        ).backward()
    recipe = {key: config[key] for key in ("epochs", "lr", "momentum", "weight_decay")}
    return Classifier(network, Recipe(**recipe, hidden_lr_scale=config["method"]["hidden_lr_scale"]))
