"""Checkpoint files that a kill, a power cut or a full disk cannot damage."""

import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins import TorchCheckpointIO
from typing_extensions import override

from lightning_interventions.checkpoints.reading import (
    UNREADABLE,
    holds_placeholder,
    load_with_placeholders,
    require_intact,
)
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import atomic_write

from .formats import CHECKPOINT_KEY

# Lightning keeps these for `load_from_checkpoint`. A resume has the live module's, and compares hashes.
_HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the target, syncs, then renames. URLs are left to Lightning."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        with atomic_write(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch hides a full disk behind a complaint about file positions
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    @override
    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if "://" in str(path):
            return super().load_checkpoint(path, map_location, weights_only)
        require_intact(Path(path))
        try:
            return super().load_checkpoint(path, map_location, weights_only)
        except pickle.UnpicklingError:
            if weights_only is not None:
                raise
        return _load_without_code(Path(path), map_location)


def _load_without_code(path: Path, map_location: Any) -> dict[str, Any]:
    """Leaves out the hyperparameters that only code could rebuild, and refuses a file that has such state elsewhere."""
    way_out = "It was left as it is. If you trust the file, pass `weights_only=False` to the Trainer's `fit` or `test`."
    try:
        checkpoint = dict(load_with_placeholders(path, map_location))
    except UNREADABLE as error:
        raise InterventionError(f"{path} cannot be read without running code from it. {way_out}") from error
    has_no_hashes = checkpoint.get(CHECKPOINT_KEY, {}).get("format_version") == 1
    for key in () if has_no_hashes else checkpoint.keys() & _HYPERPARAMETERS:
        if type(values := checkpoint.pop(key)) is dict:
            checkpoint[key] = {name: value for name, value in values.items() if not holds_placeholder((name, value))}
    if needed := [f"`{key}`" for key, value in checkpoint.items() if holds_placeholder(value)]:
        raise InterventionError(
            f"{path} has objects in {', '.join(needed)} that cannot be rebuilt without running code from it. {way_out}"
        )
    return checkpoint


def require_room(folder: Path, module: torch.nn.Module) -> None:
    """A checkpoint holds at least the weights, and is written beside its predecessor."""
    weights = [p for p in module.parameters() if p.layout == torch.strided and not torch.nn.parameter.is_lazy(p)]
    needed = 2 * sum(weight.nbytes for weight in weights)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InterventionError(f"{folder} has {free / 1e6:.1f} MB free, and checkpoints need over {needed / 1e6:.1f}.")
