"""Finds the test images that are also training images."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from PIL import Image
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from .images import CHUNK_BYTES

LUMA = (0.299, 0.587, 0.114)
THUMBNAIL_SIZE = 4
NEIGHBOURS = 8
# Saving again adds fine noise, which hardly moves a thumbnail. This is a root mean square, in levels out of 255.
MAX_THUMBNAIL_ERROR = 2.5
# The difference in brightness, pixel by pixel, relative to the image's own standard deviation.
MAX_RELATIVE_ERROR = 0.5
# A fixed camera gives many images that are all alike. A copy is much closer to one of them than to the next.
MIN_LEAD = 2.5
SAME_SETTINGS_TOLERANCE = 0.2
LOSSY_FORMATS = {"JPEG", "MPO", "WEBP", "GIF"}


def identical_images(train: Tensor, test: Tensor) -> dict[int, int]:
    """For each test image that has exactly a training image's pixels, that image's index."""
    known = {checksum: index for index, checksum in enumerate(_checksums(train))}
    return {index: known[checksum] for index, checksum in enumerate(_checksums(test)) if checksum in known}


def overlap_by_index(train: Tensor, test: Tensor) -> tuple[tuple[str, str], ...]:
    """`ImageData.overlap` for images that have no file names."""
    pairs = identical_images(train, test).items()
    return tuple((f"test image {index}", f"training image {original}") for index, original in pairs)


def resaved_images(train: Tensor, test: Tensor, tolerance: Callable[[int, int], float]) -> dict[int, int]:
    """For each RGB test image that is a training image but for compression or resizing, that image's index.

    `tolerance` gives the fraction of the limits above that applies to a test image and a training image.
    """
    thumbnails, distinct = np.unique(_thumbnails(train), axis=0, return_index=True)
    radius = MAX_THUMBNAIL_ERROR * thumbnails.shape[1] ** 0.5
    # The approximate search (eps) stays quick among many images, and still finds one that has a clear lead.
    distances, neighbours = KDTree(thumbnails).query(
        _thumbnails(test), NEIGHBOURS, eps=1, distance_upper_bound=MIN_LEAD * radius
    )
    found = {}
    for index in np.flatnonzero(distances[:, 0] <= radius).tolist():
        candidates = distinct[neighbours[index][np.isfinite(distances[index])]]
        brightness = _brightness(test[index])
        errors, order = (_brightness(train[candidates]) - brightness).square().mean((1, 2)).sqrt().sort()
        error = max(errors[0] / (MAX_RELATIVE_ERROR * brightness.std() + 1e-6), distances[index, order[0]] / radius)
        nearest = int(candidates[order[0]])
        if error < 1 and (errors[1:] > MIN_LEAD * errors[0]).all() and error < tolerance(index, nearest):
            found[index] = nearest
    return found


def saving_tolerance(first: str, second: str) -> float:
    """How much two files of one image can differ. Saving it again in the same way changes little or nothing."""
    with Image.open(first) as a, Image.open(second) as b:
        if (a.size, a.mode) != (b.size, b.mode):
            return 1
        if LOSSY_FORMATS.isdisjoint([a.format, b.format]):
            return 0
        is_saved_alike = a.format == b.format and getattr(a, "quantization", None) == getattr(b, "quantization", None)
        return SAME_SETTINGS_TOLERANCE if is_saved_alike else 1


def _checksums(pixels: Tensor) -> Iterator[bytes]:
    return (hashlib.sha256(image).digest() for image in pixels.contiguous().numpy())


def _brightness(pixels: Tensor) -> Tensor:
    return pixels.float() @ torch.tensor(LUMA)


def _thumbnails(pixels: Tensor) -> np.ndarray:
    """A coarse grid of brightness, and the mean colour. JPEG keeps little of the colour's detail."""
    rows = []
    for chunk in pixels.split(max(CHUNK_BYTES // pixels[0].numel(), 1)):
        grid = functional.adaptive_avg_pool2d(_brightness(chunk), THUMBNAIL_SIZE)
        rows.append(torch.cat([grid.flatten(1), chunk.mean((1, 2), dtype=torch.float32)], dim=1))
    return torch.cat(rows).numpy()
