"""Where the strategy keeps `last.ckpt`."""

from itertools import count
from pathlib import Path
from typing import Any


def default_last_path(trainer: Any) -> Path:
    """Beside the Trainer's own checkpoints, under a name that is no other run's."""
    monitor = trainer.checkpoint_callback
    folder = getattr(monitor, "dirpath", None)
    if folder is None or "://" in str(folder):
        folder = Path.cwd() if "://" in trainer.default_root_dir else Path(trainer.default_root_dir)
        folder /= "checkpoints"
    folder = Path(folder).absolute()
    if getattr(monitor, "last_model_path", "") and Path(monitor.last_model_path).parent == folder:
        return Path(monitor.last_model_path)
    resumed = Path(trainer.ckpt_path or "").absolute()
    if resumed.parent == folder and resumed.match("last*.ckpt"):
        return resumed
    names = (f"last-v{version}.ckpt" if version else "last.ckpt" for version in count())
    return next(folder / name for name in names if not (folder / name).exists())


def wants_last_every_epoch(trainer: Any) -> bool:
    """Not if the user has turned checkpoints off, or Lightning's callback already writes that file."""
    monitors = trainer.checkpoint_callbacks
    return bool(monitors) and not any(getattr(m, "save_last", 0) for m in monitors)
