"""Gives any model a learning rule."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from lightning_interventions.errors import InterventionError

from .base import Rule
from .bp import Backpropagation
from .dfa import DirectFeedbackAlignment
from .dynamic import DynamicInnovation
from .dynamic_predictor import PredictorOnly
from .dynamic_raw import RawApical
from .fa import FeedbackAlignment
from .kp import KolenPollack
from .layers import find_parts
from .sign import SignSymmetry

Model = TypeVar("Model", bound=nn.Module)

RULES: dict[str, type[Rule]] = {
    "bp": Backpropagation,
    "dfa": DirectFeedbackAlignment,
    "kp": KolenPollack,
    "dynamic": DynamicInnovation,
    "fa": FeedbackAlignment,
    "sign": SignSymmetry,
    "dynamic_raw": RawApical,
    "dynamic_predictor": PredictorOnly,
}


def convert(model: Model, rule: str | Rule, *, seed: int | None = None, exclude: Sequence[str] = ()) -> Model:
    """Give `model` a learning rule, in place, and return it. Create the optimizer afterwards.

    Args:
        rule: a name, such as "kp", or an instance of `Rule`.
        seed: seeds the feedback weights; by default torch's own seed. The global generator is left alone.
        exclude: name patterns of modules or weights to leave to autograd.
    """
    if isinstance(rule, str):
        if rule not in RULES:
            raise InterventionError(f"Unknown rule {rule!r}: choose one of {', '.join(RULES)}.")
        rule = RULES[rule]()
    exclude = [exclude] if isinstance(exclude, str) else exclude
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    for pattern in exclude:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InterventionError(f"exclude={pattern!r} matches no module or weight of the model.")
    if any(hasattr(module, "learning_rule") for module in model.modules()):
        raise InterventionError("This model already has a learning rule: convert a fresh copy.")
    if hasattr(rule, "parts"):
        raise InterventionError("This rule already serves a model: create one rule for each model.")

    parts = find_parts(model, exclude)
    if parts.unserved and not isinstance(rule, Backpropagation):
        reasons = "; ".join(f"{name!r}, since {reason}" for name, reason in parts.unserved.items())
        raise InterventionError(
            f"{type(rule).__name__} cannot serve {reasons}. "
            f"To leave them to autograd, pass exclude={list(parts.unserved)}."
        )
    if not parts.layers and not isinstance(rule, Backpropagation):
        raise InterventionError("The model has no Linear or Conv layer for the rule to serve.")
    rule.attach(model, parts, torch.initial_seed() if seed is None else seed)
    vars(model)["learning_rule"] = rule
    return model
