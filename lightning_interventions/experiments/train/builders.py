"""Builds a run's rule, callbacks, loggers and model from its config."""

from dataclasses import replace
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping, Timer
from pytorch_lightning.loggers import Logger

from lightning_interventions.data.datamodule import ImageDataModule
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.config import Target
from lightning_interventions.models.classifier import Classifier, Recipe
from lightning_interventions.models.resnet import ResNet
from lightning_interventions.redaction import redact
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.conversion import convert
from lightning_interventions.rules.dynamic import DynamicInnovation

from .config import TrainConfig


def build_rule(config: TrainConfig) -> Rule:
    return _build("method.rule", config.method.rule, Rule)


def build_callbacks(config: TrainConfig) -> list[Callback]:
    callbacks = [_build(f"callbacks.{name}", target, Callback) for name, target in (config.callbacks or {}).items()]
    for callback in callbacks:
        if isinstance(callback, EarlyStopping | Timer):
            raise InterventionError(f"A run trains for all its epochs, so it takes no {type(callback).__name__}.")
    return callbacks


def build_loggers(config: TrainConfig) -> list[Logger]:
    save_dir = str(config.run_folder())
    return [_build(f"logger.{name}", each, Logger, save_dir=save_dir) for name, each in (config.logger or {}).items()]


def build_classifier(config: TrainConfig, rule: Rule, datamodule: ImageDataModule) -> Classifier:
    data = datamodule.data
    network = convert(ResNet(config.depth, len(data.classes), data.channels, config.seed), rule, seed=config.seed)
    recipe = Recipe(config.epochs, config.lr, config.momentum, config.weight_decay, config.method.hidden_lr_scale)
    classifier, examples = Classifier(network, recipe), calibration_examples(config, rule)
    probe = replace(datamodule.probe_batches(examples, torch.device("cpu")), batch_size=examples)
    classifier.calibrate(*next(iter(probe)), config.batch_size)
    return classifier


def calibration_examples(config: TrainConfig, rule: Rule) -> int:
    """The images in the first pass. Most rules only need to see the shapes."""
    return max(config.batch_size, rule.predictor_examples) if isinstance(rule, DynamicInnovation) else 2


def _build(key: str, target: Target, kind: type, **offered: Any) -> Any:
    """The object that `target` describes. Its own error may quote a credential, so that is not passed on."""
    try:
        make = instantiate(target.values(), _partial_=True, _convert_="all")
        built = make(**{name: value for name, value in offered.items() if _is_open(make, name)})
    except InstantiationException:
        raise InterventionError(f"{key}: cannot import {target.target}; is its folder on PYTHONPATH?") from None
    except Exception as error:
        redact({key: target.values()})  # so that its credentials are known
        raise InterventionError(f"{key}: {redact(' '.join(str(error).split()) or repr(error))}") from None
    if not isinstance(built, kind):
        raise InterventionError(f"{key} must be a subclass of {kind.__name__}, and {type(built).__name__} is not.")
    return built


def _is_open(make: partial[Any], argument: str) -> bool:
    """Whether `make` takes this argument, and the config has not given it."""
    taken = signature(make).parameters.values()
    is_taken = any(each.name == argument or each.kind is Parameter.VAR_KEYWORD for each in taken)
    return is_taken and argument not in make.keywords
