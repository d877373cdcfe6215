import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_interventions.data import decoding, load_folder
from lightning_interventions.errors import InterventionError

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def save(root, name, image, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (Image.new("RGB", (8, 8), image) if isinstance(image, tuple) else image).save(root / name, **options)


@pytest.fixture
def root(tmp_path):
    for name, colour in {"ant": RED, "bee": GREEN, "cat": BLUE}.items():
        for index in range(3):
            save(tmp_path, f"train/{name}/{index}.png", colour)
    save(tmp_path, "test/cat/0.png", BLUE)
    return tmp_path


def decoded(root, name, image, **options):
    (root / "test/cat/0.png").unlink(missing_ok=True)
    save(root, f"test/cat/{name}", image, **options)
    return load_folder(root, size=8).test.pixels[0].int()


def test_labels_come_from_train_by_name(root):
    data = load_folder(root, size=8)
    assert data.classes == ["ant", "bee", "cat"]
    assert data.train.labels.tolist() == data.train.pixels[:, 0, 0].argmax(1).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert data.test.labels.tolist() == [2]
    scaled = data.train.pixels.double().flatten(0, 2) / 255
    assert data.mean == pytest.approx(scaled.mean(0).tolist())
    assert data.deviation == pytest.approx(scaled.std(0, correction=0).tolist())


def test_stray_files_change_nothing(root, capsys):
    clean = load_folder(root, size=8).fingerprint
    for name in (".DS_Store", "ant/.DS_Store", "ant/._0.png", "ant/Thumbs.db", "ant/notes.txt", "labels.csv"):
        (root / "train" / name).write_text("stray")
    save(root, "train/.ipynb_checkpoints/0.png", RED)
    save(root, "train/__MACOSX/ant/0.png", RED)
    assert load_folder(root, size=8).fingerprint == clean
    assert "Ignoring 2 files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), (90, 90, 90)),
        ("grey16.png", Image.fromarray(np.full((8, 8), 90 * 257, np.uint16)), (90, 90, 90)),
        ("opaque.png", Image.new("RGBA", (8, 8), (*RED, 255)), RED),
        ("clear.png", Image.new("RGBA", (8, 8), (*RED, 0)), (255, 255, 255)),
        ("palette.png", Image.new("RGB", (8, 8), RED).convert("P"), RED),
        ("LARGE.JPG", Image.new("RGB", (300, 170), BLUE), BLUE),
        ("print.jpeg", Image.new("RGB", (3, 5), BLUE).convert("CMYK"), BLUE),
        ("deeper/web.webp", Image.new("RGB", (8, 8), (90, 90, 90)), (90, 90, 90)),
    ],
)
def test_images_as_people_save_them(root, name, image, expected):
    assert (decoded(root, name, image) - torch.tensor(expected)).abs().max() <= 2


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png"])
def test_exif_rotation_is_honoured(root, name):
    stored = Image.new("L", (64, 64))
    stored.paste(255, (0, 0, 32, 64))
    exif = Image.Exif()
    exif[0x0112] = 6  # view it a quarter turn clockwise, so the white left half goes on top
    pixels = decoded(root, name, stored, exif=exif)
    assert pixels[:3].min() > 240 and pixels[5:].max() < 15


def test_accents_match_however_the_system_stores_them(root):
    save(root, "train/" + unicodedata.normalize("NFC", "écureuil") + "/0.png", RED)
    save(root, "test/" + unicodedata.normalize("NFD", "écureuil") + "/0.png", RED)
    assert load_folder(root, size=8).test.labels.tolist() == [2, 3]


def test_a_subset_is_balanced(root):
    assert load_folder(root, size=8, train_size=7).train.labels.bincount().tolist() == [3, 2, 2]
    with pytest.raises(InterventionError, match=r"data\.train_size must lie between 3 .* and 9"):
        load_folder(root, train_size=10)


def test_a_set_too_large_for_memory_lies_in_a_file_and_is_the_same(root, monkeypatch):
    resident, mapped, memmap = load_folder(root, size=8), [], np.memmap
    monkeypatch.setattr(decoding, "available_memory", lambda: 100)
    monkeypatch.setattr(np, "memmap", lambda *args, **options: (mapped.append(1), memmap(*args, **options))[1])
    assert load_folder(root, size=8).fingerprint == resident.fingerprint
    assert len(mapped) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "train/bee/1.png").write_text("text"), r"Cannot read the image .*bee/1\.png"),
        (lambda root: (p := root / "train/bee/1.png").write_bytes(p.read_bytes()[:50]), r"bee/1\.png"),
        (lambda root: (root / "test").rename(root / "eval"), "If eval/ holds the test images, rename it"),
        (lambda root: (root / "train").rename(root / "fit"), "has test/ but no train/"),
        (lambda root: (root / "train/bee/4.png").symlink_to("gone.png"), r"Cannot read .*bee/4\.png"),
        (lambda root: (root / "train/dog").mkdir(), "dog holds no image"),
        (lambda root: save(root, "test/dog/0.png", RED), "'dog' that train/ lacks"),
        (lambda root: (root / "test/cat/0.png").unlink(), "test holds no image"),
    ],
)
def test_a_fault_is_named(root, spoil, message):
    spoil(root)
    with pytest.raises(InterventionError, match=message):
        load_folder(root)
