"""Turns image files into one array of pixels."""

import math
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from lightning_interventions.errors import InterventionError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
SHARE_OF_MEMORY = 0.25
# Below this size a file's cost is Python's, and threads only contend for it.
BYTES_THAT_REPAY_THREADS = 16_000


def decode_images(paths: Sequence[str], size: int) -> Tensor:
    pixels = _allocate((len(paths), size, size, 3))

    def decode_into(index: int) -> None:
        try:
            pixels[index] = _decode(paths[index], size)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InterventionError(f"Cannot read the image {paths[index]} ({error}): replace or remove it.") from error

    decode_into(0)
    rest = range(1, len(paths))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        is_large = Path(paths[0]).stat().st_size > BYTES_THAT_REPAY_THREADS
        decoded = (pool.map if is_large else map)(decode_into, rest)
        for _ in tqdm(decoded, "Decoding", total=len(rest), delay=2, leave=False, disable=None):
            pass
    return torch.from_numpy(pixels)


def _decode(path: str, size: int) -> np.ndarray:
    with Image.open(path) as file:
        file.draft(None, (2 * size, 2 * size))  # a JPEG photograph decodes many times faster at a smaller scale
        ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if image.mode.startswith("I;16"):  # converting would clip to 255, not scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no set range")
        if image.has_transparency_data:  # what lies under a transparent pixel is arbitrary
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return np.asarray(image)


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    """In memory if it fits with room to spare, or else in a temporary file."""
    needed = math.prod(shape)
    if needed <= SHARE_OF_MEMORY * psutil.virtual_memory().available:
        return np.empty(shape, np.uint8)
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise InterventionError(
            f"The decoded images need {needed / 2**30:.1f} GiB, more than {tempfile.gettempdir()} has free: "
            "set TMPDIR to a larger disk, or lower data.size."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)
