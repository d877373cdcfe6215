from pathlib import Path

import numpy as np
import pytest
from image_support import scene, write_scenes
from PIL import Image

from lightning_interventions.data import ImageDataModule, load_folder
from lightning_interventions.errors import InterventionError


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("renamed.bmp", 24, {}),
        ("saved again.jpg", 24, {}),
        ("rough.jpeg", 24, {"quality": 45}),
        ("web.webp", 24, {}),
        ("palette.gif", 24, {}),
        ("enlarged.png", 61, {}),
    ],
)
def test_a_copy_is_found_however_it_was_saved(tmp_path, suffix, name, size, options):
    write_scenes(tmp_path / "train", suffix=suffix)
    write_scenes(tmp_path / "test", first_seed=50, suffix=suffix)
    original, copy = tmp_path / "train/elm" / f"2.{suffix}", tmp_path / "test/oak" / name
    Image.open(original).resize((size, size)).save(copy, **options)
    assert load_folder(tmp_path).overlap == ((str(copy), str(original)),)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_frames_from_a_fixed_camera_are_not_copies(tmp_path, suffix):
    background, generator = np.asarray(scene(0)), np.random.default_rng(0)
    for index in range(80):
        path = tmp_path / ("train", "test")[index % 2] / ("good", "bad")[index // 40] / f"{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        frame = background + generator.normal(0, 3, background.shape)
        Image.fromarray(frame.clip(0, 255).astype(np.uint8)).save(path, quality=80 + index % 15)
    assert load_folder(tmp_path).overlap == ()


def test_more_than_one_test_image_in_a_hundred_is_an_error(tmp_path):
    write_scenes(tmp_path / "train")
    write_scenes(tmp_path / "test", 50, first_seed=50)
    scene(0).save(tmp_path / "test/elm/7.png")
    assert ImageDataModule(load_folder(tmp_path)).data.record()["overlap"] == 1
    scene(1).save(tmp_path / "test/elm/8.png")
    with pytest.raises(InterventionError, match=r"2 of the 100 test images \(.*elm/7\.png is a copy of .*elm/0\.png"):
        ImageDataModule(load_folder(tmp_path))
    assert len(ImageDataModule(load_folder(tmp_path), max_overlap=0.02).data.overlap) == 2


def test_a_subset_counts_the_images_that_it_uses(tmp_path):
    write_scenes(tmp_path / "train")
    (tmp_path / "test").symlink_to("train")
    assert len(load_folder(tmp_path).overlap) == 10
    assert len(load_folder(tmp_path, test_size=6).overlap) == 6
    assert [Path(copy).parent.name for copy, _ in load_folder(tmp_path, train_size=2).overlap] == ["elm", "oak"]
