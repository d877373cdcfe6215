"""A user's own images: `train/<class>/...` and `test/<class>/...`."""

import os
import unicodedata
from pathlib import Path

import torch

from lightning_interventions.console import logger
from lightning_interventions.errors import InterventionError

from .decoding import SUFFIXES, decode_images
from .images import ImageData, Split, channel_statistics
from .subsets import balanced_subset

_SYSTEM_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}


def load_folder(
    root: str | Path, size: int = 32, train_size: int | None = None, test_size: int | None = None
) -> ImageData:
    """Read the images as RGB, each scaled and centre-cropped to `size` by `size`."""
    root = Path(root)
    train, test = _list_classes(root, "train"), _list_classes(root, "test")
    classes = list(train)
    if empty := [name for name in classes if not train[name]]:
        raise InterventionError(f"{root / 'train' / empty[0]} holds no image ({', '.join(SUFFIXES)}).")
    if len(classes) < 2:
        raise InterventionError(f"{root / 'train'} needs a folder for each of at least two classes.")
    if unknown := [name for name in test if name not in train and test[name]]:
        raise InterventionError(f"{root / 'test'} has a class {unknown[0]!r} that train/ lacks: rename or remove it.")
    if not any(test.values()):
        raise InterventionError(f"{root / 'test'} holds no image in a class folder ({', '.join(SUFFIXES)}).")

    splits = []
    for found, count, key in ((train, train_size, "data.train_size"), (test, test_size, "data.test_size")):
        paths = [path for name in classes for path in found.get(name, [])]
        labels = torch.tensor([label for label, name in enumerate(classes) for _ in found.get(name, [])])
        chosen = balanced_subset(labels, count, key)
        splits.append(Split(decode_images([paths[i] for i in chosen.tolist()], size), labels[chosen]))
    return ImageData(splits[0], splits[1], classes, *channel_statistics(splits[0].pixels))


def _list_classes(root: Path, split: str) -> dict[str, list[str]]:
    """Each class's image paths, in an order that depends on the names alone."""
    folder = root / split
    if not folder.is_dir():
        missing = folder if root.is_dir() else root
        raise InterventionError(
            f"There is no folder {missing}: data.root must hold train/ and test/, each with a folder a class."
        )
    classes: dict[str, list[str]] = {}
    skipped: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        folders[:] = sorted(filter(_is_visible, folders), key=_composed)
        inside = Path(parent).relative_to(folder).parts
        images = classes.setdefault(_composed(inside[0]), []) if inside else skipped
        for name in sorted(filter(_is_visible, files), key=_composed):
            (images if name.lower().endswith(SUFFIXES) else skipped).append(f"{parent}{os.sep}{name}")
    if skipped:
        logger.info(f"Ignoring {len(skipped)} file(s) that are not images in a class folder, such as {skipped[0]}")
    return classes


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def _composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _refuse(error: OSError) -> None:
    raise InterventionError(f"Cannot list {error.filename}: {error.strerror}.")
