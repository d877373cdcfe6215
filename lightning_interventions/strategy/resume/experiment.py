"""What tells one experiment from another, so that none is resumed from another's checkpoint by accident."""

import hashlib
import inspect
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import is_dataclass
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lightning_interventions.errors import InterventionError
from lightning_interventions.redaction import is_credential_name, redact
from lightning_interventions.reproducibility.digest import digest

from .formats import strategy_part

# These say how long a run is, where it starts and what it shows, and may change from one start to the next.
_NOT_THE_EXPERIMENT = re.compile(
    r"(^|\.)((max|min|num|n)_epochs|epochs|(max|min)_steps|max_time|ckpt_path|loggers?|(enable_)?progress_bar)(\.|$)"
)
_OBSERVERS = {"Checkpoint", "EarlyStopping", "Timer", "ProgressBar", "LambdaCallback"}
_STATELESS_INTERVENTIONS = {"GradientAccumulationScheduler", "ModelPruning"}
_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)
_MAX_DEPTH = 12
_MAX_SHOWN = 5


class AnotherExperimentError(InterventionError):
    @classmethod
    def of(cls, path: object, differences: list[str]) -> "AnotherExperimentError":
        more = f"; and {len(differences) - _MAX_SHOWN} more" if len(differences) > _MAX_SHOWN else ""
        return cls(
            f"{path} is another experiment's checkpoint: {'; '.join(differences[:_MAX_SHOWN])}{more}. It was left as "
            "it is. Give this experiment a `folder` of its own or, to go on from that checkpoint all the same, pass "
            "its path as `ckpt_path`."
        )


class Experiment:
    """Its hyperparameters are taken before the `setup` hooks, which may derive others from the run's length.

    Only numbers are kept as they are. Any other value may be or hold a credential, and is kept as a hash.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._resumed: tuple[object, dict[str, Any]] | None = None
        self.description: dict[str, Any] = {"hyperparameters": self._hyperparameters()}

    def note_callbacks(self) -> None:
        self.description["callbacks"] = sorted(filter(None, map(_callback_name, self._trainer.callbacks)))

    def note_optimizers(self) -> None:
        """They are built after the checkpoint is chosen, whose learning rates would replace theirs unseen."""
        self.description["optimizers"] = dict(_optimizer_settings(self._trainer.optimizers))
        if self._resumed is not None:
            path, saved = self._resumed
            if found := _changed(saved.get("optimizers", {}), self.description["optimizers"], shared_only=True):
                raise AnotherExperimentError.of(path, found)

    def require_same(self, checkpoint: Mapping[str, Any], path: object) -> None:
        saved = (strategy_part(checkpoint, path) or {}).get("experiment")
        if saved is None:  # format 1 has only Lightning's copy of the hyperparameters, as they were at the save
            stored = _described(checkpoint.get("hyper_parameters"), checkpoint.get("datamodule_hyper_parameters"))
            found = _changed(stored, self._hyperparameters(), shared_only=True)
        else:
            found = _changed(saved["hyperparameters"], self.description["hyperparameters"])
        if saved is not None and "callbacks" in self.description:  # an evaluation needs none of the callbacks
            before, now = Counter(saved["callbacks"]), Counter(self.description["callbacks"])
            found += [f"it had the callback {name}" for name in before - now]
            found += [f"it lacked the callback {name}" for name in now - before]
        if found:
            raise AnotherExperimentError.of(path, found)
        self._resumed = path, saved or {}

    def _hyperparameters(self) -> dict[str, Any]:
        datamodule = self._trainer.datamodule
        return _described(self._trainer.lightning_module.hparams, None if datamodule is None else datamodule.hparams)


def _changed(before: dict[str, Any], now: dict[str, Any], shared_only: bool = False) -> list[str]:
    found = []
    for name in sorted(before.keys() & now.keys() if shared_only else before | now):
        if name not in before or name not in now:
            found.append(f"it {'had' if name in before else 'had no'} `{name}`")
        elif before[name] != now[name] and repr(before[name]) != repr(now[name]):  # NaN is not equal to itself
            is_hashed = isinstance(before[name], str) or isinstance(now[name], str)
            found.append(f"`{name}` " + ("differs" if is_hashed else f"was {before[name]}, and is now {now[name]}"))
    return found


def _described(module: Any, datamodule: Any) -> dict[str, Any]:
    pairs = [*_flattened("", module or {}), *_flattened("datamodule", datamodule or {})]
    return {redact({"name": name})["name"]: value for name, value in pairs}


def _flattened(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    is_credential = is_credential_name(name.rpartition(".")[2])
    if _NOT_THE_EXPERIMENT.search(name) or (is_credential and isinstance(value, str)):
        return  # a new key to the same service makes no new experiment
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, item in _items(value):
            yield from _flattened(f"{name}.{key}" if name else str(key), item, depth + 1)
    elif (value is None or isinstance(value, Real)) and not is_credential:
        yield name, value if value is None or type(value) in (bool, int) else float(value)
    else:
        yield name, _hashed(value, depth)


def _hashed(value: Any, depth: int) -> str:
    try:
        text = _text(value, depth)
    except Exception:  # whatever a user saves as a hyperparameter, it must not stop the fit
        text = type(value).__qualname__
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _items(mapping: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for key in mapping:
        try:
            yield key, mapping[key]
        except Exception:  # a Hydra config raises for a value that is missing, or that it cannot interpolate here
            yield key, None


def _text(value: Any, depth: int) -> str:
    """The same for equal values in every process, which `repr` is not."""
    inner = partial(_text, depth=depth + 1)
    if depth > _MAX_DEPTH:
        return type(value).__qualname__
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        return digest([value])
    if isinstance(value, np.ndarray):
        return inner(value.tolist()) if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, Mapping):
        return str(sorted((inner(key), inner(item)) for key, item in _items(value)))
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes | range):
        return str((sorted if isinstance(value, Set) else list)(map(inner, value)))
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__qualname__
    if is_dataclass(value) and hasattr(value, "__dict__"):
        return type(value).__qualname__ + inner(vars(value))
    if type(value).__repr__ is object.__repr__:
        return type(value).__qualname__ + inner(_numeric_arguments(value))
    return _ADDRESS.sub("", str(value))


def _callback_name(callback: Any) -> str | None:
    """None for one that leaves no trace in a checkpoint, and for those of Lightning's that change no weight."""
    kind = type(callback)
    lightnings = {base.__name__ for base in kind.__mro__ if ".callbacks." in base.__module__ and _is_lightnings(base)}
    if lightnings & _OBSERVERS:
        return None
    if callback.state_key != kind.__qualname__:
        return redact(str(callback.state_key))
    has_state = not kind.state_dict.__module__.endswith(".callbacks.callback")
    if not (has_state or lightnings & _STATELESS_INTERVENTIONS):
        return None
    arguments = ", ".join(f"{name}={value}" for name, value in _numeric_arguments(callback).items())
    return f"{kind.__name__}({arguments})"


def _is_lightnings(kind: type) -> bool:
    return kind.__module__.startswith(("pytorch_lightning.", "lightning.pytorch."))


def _numeric_arguments(thing: object) -> dict[str, Any]:
    """The numbers that `thing` keeps under the names of its constructor's arguments."""
    kept = getattr(thing, "__dict__", {})
    names = [name for name in inspect.signature(type(thing).__init__).parameters if name in kept]
    return {name: kept[name] for name in names if _is_numeric(kept[name]) and not is_credential_name(name)}


def _is_numeric(value: object) -> bool:
    numbers = [*value, *value.values()] if isinstance(value, dict) and value else [value]
    return all(isinstance(number, Real) for number in numbers)


def _optimizer_settings(optimizers: list[Any]) -> Iterator[tuple[str, float]]:
    for place, optimizer in enumerate(optimizers):
        for index, group in enumerate(optimizer.param_groups):
            # A scheduler has already changed the group's rate, in a way that may depend on the run's length.
            settings = group | {"lr": group.get("initial_lr", group.get("lr"))}
            for name in optimizer.defaults.keys() & settings.keys():
                for part, value in enumerate(settings[name] if type(settings[name]) is tuple else [settings[name]]):
                    if isinstance(value, Real | torch.Tensor) and not isinstance(value, bool):
                        key = f"optimizers[{place}].param_groups[{index}].{name}{f'[{part}]' if part else ''}"
                        yield key, float(f"{float(value):.6g}")  # a rate may be held in float32
