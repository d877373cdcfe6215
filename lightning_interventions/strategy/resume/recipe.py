"""How a fit trains, as far as its Trainer shows: the network, its rules, the optimizers and their schedules."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from lightning_interventions._compat.parameters import inner_schedulers

from .descriptions import flattened, hashed, numeric_arguments

Settings = Iterator[tuple[str, Any]]

# Sizes are left to `load_state_dict`, since a lazy layer does not know its own yet.
_LAYER_SETTINGS = ("p", "stride", "padding", "padding_mode", "dilation", "kernel_size", "negative_slope", "num_heads")
# torch's schedulers keep some of their arguments under other names.
_DERIVED = ("lr_lambdas", "min_lrs", "max_lrs", "total_size", "step_ratio", "schedule_phases", "anneal_func_type")
_NO_SETTING = {"self", "optimizer", "last_epoch", "verbose"}
_DURATION = re.compile(r"step|epoch|iter|milestone|size|warm|period|^T_", re.IGNORECASE)


def trainer_settings(trainer: Any) -> dict[str, Any]:
    clip = float(trainer.gradient_clip_val or 0)
    algorithm = getattr(trainer.gradient_clip_algorithm, "value", "norm")
    return {
        "precision": str(trainer.precision),
        "accumulate_grad_batches": int(trainer.accumulate_grad_batches),
        "gradient_clip_val": clip,
    } | ({"gradient_clip_algorithm": algorithm} if clip else {})


def run_length(trainer: Any) -> str:
    """What a schedule's length may follow from."""
    return f"{trainer.max_epochs} epochs, {trainer.max_steps} steps, {trainer.world_size} processes"


def learning_rules(model: nn.Module) -> list[str]:
    found = []
    for name, module in _named_modules(model):
        rule = vars(module).get("learning_rule")
        if hasattr(rule, "parts") and type(rule).__name__ != "Backpropagation":  # that one changes nothing
            arguments = ", ".join(f"{key}={value}" for key, value in numeric_arguments(rule).items())
            layers = hashed(set(rule.parts.layers), 0)[:6]  # type: ignore[union-attr]
            found.append(f"{type(rule).__name__}({arguments}) on `{name or 'the module'}` (layer set {layers})")
    return found


def layers(model: nn.Module) -> Settings:
    """torch's own, under names that do not change when they are materialised, parametrized or synchronised."""
    for name, module in _named_modules(model):
        bases = (getattr(module, "cls_to_become", None) or type(module)).__mro__
        kind = next(base for base in bases if base.__module__.startswith("torch.nn.modules."))
        if not kind.__module__.endswith((".module", ".container")):
            kept = vars(module)
            settings = ", ".join(f"{key}={kept[key]}" for key in _LAYER_SETTINGS if key in kept)
            yield name, f"{'BatchNorm' if 'BatchNorm' in kind.__name__ else kind.__name__}({settings})"


def _named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if "parametrizations" not in (path := name.split(".")):
            yield ".".join(part for part in path if part != "_orig_mod"), module  # torch.compile's wrapper


def optimizer_settings(optimizers: list[Any]) -> Iterator[tuple[str, float]]:
    for place, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            # A scheduler has already changed the group's rate, in a way that may depend on the run's length.
            settings = group | {"lr": group.get("initial_lr", group.get("lr"))}
            for name in optimizer.defaults.keys() & settings.keys():
                for part, value in enumerate(settings[name] if type(settings[name]) is tuple else [settings[name]]):
                    if isinstance(value, Real | torch.Tensor) and not isinstance(value, bool):
                        key = f"optimizers[{place}].param_groups[{index}].{name}{f'[{part}]' if part else ''}"
                        yield key, float(f"{float(value):.6g}")  # a rate may be held in float32


def optimizer_kinds(trainer: Any) -> dict[str, str]:
    """The optimizers and schedulers by class, with their switches."""
    kinds = {}
    for place, optimizer in enumerate(trainer.optimizers):
        switches = [name for name in ("nesterov", "amsgrad", "maximize", "centered") if optimizer.defaults.get(name)]
        kinds[f"optimizers[{place}]"] = " with ".join([type(optimizer).__name__, *switches])
        kinds[f"len(optimizers[{place}].param_groups)"] = str(len(optimizer.param_groups))
    for place, config in enumerate(trainer.lr_scheduler_configs):
        kinds[f"schedulers[{place}].interval"] = str(config.interval)
    return kinds | {name: type(scheduler).__name__ for name, scheduler in _schedulers(trainer)}


def scheduler_settings(trainer: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rates and factors, and apart from them all that may follow from the run's length."""
    fixed: dict[str, Any] = {}
    timing = {f"schedulers[{i}].frequency": int(each.frequency) for i, each in enumerate(trainer.lr_scheduler_configs)}
    for prefix, scheduler in _schedulers(trainer):
        kept = {name.lstrip("_"): value for name, value in vars(scheduler).items()}
        bases: tuple[Any, ...] = type(scheduler).__mro__[:-1]
        arguments = {name for base in bases for name in inspect.signature(base.__init__).parameters}
        for name in kept.keys() & {*arguments, *_DERIVED} - _NO_SETTING - {"schedulers"}:
            value = list(map(_numbers_in, kept[name])) if name == "lr_lambdas" else kept[name]
            is_fixed = isinstance(value, float | str) or name in ("gamma", "eta_min", "min_lrs", "max_lrs")
            home = fixed if is_fixed and not _DURATION.search(name) else timing
            home.update(
                flattened(f"{prefix}.{name}", sorted(value.elements()) if hasattr(value, "elements") else value)
            )
    return fixed, timing


def _schedulers(trainer: Any) -> Settings:
    waiting = [(f"schedulers[{place}]", config.scheduler) for place, config in enumerate(trainer.lr_scheduler_configs)]
    for name, scheduler in waiting:
        yield name, scheduler
        waiting += [(f"{name}[{place}]", inner) for place, inner in enumerate(inner_schedulers(scheduler))]


def _numbers_in(function: Any) -> list[Any]:
    """Those that a LambdaLR's function is written with, or closes over. Calling it might change its state."""
    if isinstance(function, partial):
        values = [*function.args, *function.keywords.values(), *_numbers_in(function.func)]
    elif inspect.isfunction(function):
        values = [*function.__code__.co_consts, *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # a variable that has no value yet
                values.append(cell.cell_contents)
    else:
        values = list(numeric_arguments(function).values())
    return sorted({float(value) for value in values if isinstance(value, Real)})
