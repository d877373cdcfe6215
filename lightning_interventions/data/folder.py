"""A user's own images, with a folder for each class."""

from pathlib import Path

import torch
from torch import Tensor

from lightning_interventions.arguments import require_integer
from lightning_interventions.console import counted
from lightning_interventions.errors import InterventionError

from .decoding import decode_images
from .images import ImageData, Split, channel_statistics
from .layout import find_layout
from .listing import Classes
from .overlap import identical_images, resaved_images, saving_tolerance
from .subsets import balanced_subset


def load_folder(
    root: str | Path, size: int = 32, train_size: int | None = None, test_size: int | None = None
) -> ImageData:
    """Read a folder of images as RGB, each scaled and centre-cropped to a square.

    Args:
        root: holds `train/` and `test/` (or `val/`), each with a folder for each class. If it holds only the class
            folders, a fifth of each class becomes the test set.
        size: the side of the square, in pixels.
        train_size: take a class-balanced subset of this many training images.
        test_size: the same for the test images.

    Returns:
        The decoded images. Their `split` says which folders were used, and `overlap` names the test images that
        are copies of training images.

    Example:
        >>> from PIL import Image
        >>> for name, colour in (("cherry", "red"), ("lime", "green")):
        ...     Path("fruit", name).mkdir(parents=True)
        ...     for index in range(5):
        ...         Image.new("RGB", (40, 30), colour).rotate(10 * index).save(f"fruit/{name}/{index}.png")
        >>> data = load_folder("fruit", size=16)
        >>> data.classes, len(data.train), len(data.test)
        (['cherry', 'lime'], 8, 2)
    """
    require_integer("size", size, 1)
    layout = find_layout(Path(root).expanduser())
    classes = list(layout.train)
    train_paths, train_labels = _choose(layout.train, classes, train_size, "data.train_size")
    # In a split of our own, the subset is taken once the copies are out.
    test_paths, test_labels = _choose(
        layout.test, classes, None if layout.is_own_split else test_size, "data.test_size"
    )
    pixels, pixel_range = decode_images([*train_paths, *test_paths], size)
    train = Split(torch.from_numpy(pixels[: len(train_paths)]), train_labels)
    test = Split(torch.from_numpy(pixels[len(train_paths) :]), test_labels)

    copies = resaved_images(train.pixels, test.pixels, lambda i, j: saving_tolerance(test_paths[i], train_paths[j]))
    copies |= identical_images(train.pixels, test.pixels)
    description = layout.description
    if layout.is_own_split:
        if len(copies) == len(test):
            raise InterventionError(f"Every image held out of {root} is a copy of another: add more distinct images.")
        if copies:
            description += f" Left out of the test set: {counted(len(copies), 'duplicate')} of training images."
        kept = torch.tensor([index for index in range(len(test)) if index not in copies])
        test, copies = test.take(kept[balanced_subset(test.labels[kept], test_size, "data.test_size")]), {}
    overlap = tuple((test_paths[index], train_paths[copies[index]]) for index in sorted(copies))
    return ImageData(train, test, classes, *channel_statistics(train.pixels), description, overlap, pixel_range)


def _choose(found: Classes, classes: list[str], count: int | None, option: str) -> tuple[list[str], Tensor]:
    paths = [path for name in classes for path in found.get(name, [])]
    labels = torch.tensor([label for label, name in enumerate(classes) for _ in found.get(name, [])])
    chosen = balanced_subset(labels, count, option)
    return [paths[index] for index in chosen.tolist()], labels[chosen]
