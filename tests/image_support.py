"""Image folders, for tests."""

import numpy as np
from PIL import Image


def scene(seed, size=24):
    """Smooth patches of colour, which compress as a photograph does."""
    patches = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((size, size), Image.Resampling.BICUBIC)


def write_scenes(folder, count=5, first_seed=0, classes=("elm", "oak"), suffix="png"):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            scene(first_seed + label * count + index).save(folder / name / f"{index}.{suffix}")
    return folder
