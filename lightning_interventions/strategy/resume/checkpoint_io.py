"""Checkpoint files that a kill, a power cut or a full disk cannot damage."""

import shutil
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.plugins import TorchCheckpointIO
from typing_extensions import override

from lightning_interventions.checkpoints.reading import require_intact
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import atomic_write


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
        if "://" not in str(path):
            require_intact(Path(path))
        return super().load_checkpoint(path, map_location, weights_only)


def require_room(folder: Path, module: torch.nn.Module) -> None:
    """A checkpoint holds at least the weights, and is written beside its predecessor."""
    weights = [p for p in module.parameters() if p.layout == torch.strided and not torch.nn.parameter.is_lazy(p)]
    needed = 2 * sum(weight.nbytes for weight in weights)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise InterventionError(f"{folder} has {free / 1e6:.1f} MB free, and checkpoints need over {needed / 1e6:.1f}.")
