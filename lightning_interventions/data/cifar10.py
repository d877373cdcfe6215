"""CIFAR-10 (Krizhevsky, 2009), from its official archive."""

import shutil
import tarfile
from pathlib import Path

import torch
from filelock import FileLock
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import check_integrity

from lightning_interventions.console import logger
from lightning_interventions.errors import InterventionError
from lightning_interventions.files import atomic_write, require_writable

from .download import DownloadError, download
from .images import ImageData, Split
from .overlap import overlap_by_index
from .subsets import balanced_subset

MEAN = (0.4914, 0.4822, 0.4465)
DEVIATION = (0.2470, 0.2435, 0.2616)


def load_cifar10(
    root: str | Path, train_size: int | None = None, test_size: int | None = None, url: str | None = None
) -> ImageData:
    """Read CIFAR-10, and download it first if it is not there.

    Args:
        root: the folder that holds the archive, or is to receive it.
        train_size: take a class-balanced subset of this many training images.
        test_size: the same for the test images.
        url: a mirror of the archive. It may hold a password or a token, so no message repeats it.

    Returns:
        The official 50,000 training and 10,000 test images.

    Example:
        >>> len(load_cifar10("data").train)  # doctest: +SKIP
        50000
    """
    root = Path(root).expanduser()
    if not _is_unpacked(root):
        require_writable(root)
        with FileLock(root / ".cifar10.lock"):  # parallel jobs wait here, then find the files
            if not _is_unpacked(root):
                _unpack(_archive(root, url), root / CIFAR10.base_folder)
    splits = []
    for is_train, size, option in ((True, train_size, "data.train_size"), (False, test_size, "data.test_size")):
        source = CIFAR10(root, train=is_train)
        split = Split(torch.from_numpy(source.data).contiguous(), torch.tensor(source.targets))
        splits.append(split.take(balanced_subset(split.labels, size, option)))
    train, test = splits
    overlap = overlap_by_index(train.pixels, test.pixels)
    return ImageData(train, test, source.classes, MEAN, DEVIATION, "The official split.", overlap, flip=True)


def _is_unpacked(root: Path) -> bool:
    """A file with other content, such as altered labels, is someone's work: unpacking must not replace it."""
    listed = [*CIFAR10.train_list, *CIFAR10.test_list, (CIFAR10.meta["filename"], CIFAR10.meta["md5"])]
    files = {root / CIFAR10.base_folder / name: md5 for name, md5 in listed}
    found = [file for file in files if file.exists()]
    if changed := [file for file in found if not check_integrity(file, files[file])]:
        raise InterventionError(f"{changed[0]} is not CIFAR-10's (its MD5 differs): move it, or change data.root.")
    return len(found) == len(files)


def _unpack(archive: Path, folder: Path) -> None:
    """Each missing file appears whole, so that a kill leaves nothing that looks altered."""
    with tarfile.open(archive) as packed:
        for member in packed:
            target = folder / Path(member.name).name
            if (content := packed.extractfile(member)) and not target.exists():
                with atomic_write(target) as file:
                    shutil.copyfileobj(content, file)


def _archive(root: Path, url: str | None) -> Path:
    archive = root / CIFAR10.filename
    if not archive.exists():
        source = "data.url" if url else CIFAR10.url
        logger.info(f"Downloading CIFAR-10 from {source} to {archive}")
        try:
            download(url or CIFAR10.url, archive, CIFAR10.tgz_md5)
        except DownloadError as error:
            raise InterventionError(
                f"Cannot download CIFAR-10 from {source} ({error}): put {archive.name} in {root.absolute()}, "
                "or add experiment=quickstart, which needs no download."
            ) from error
    elif not check_integrity(archive, CIFAR10.tgz_md5):
        raise InterventionError(f"{archive} is not the CIFAR-10 archive (its MD5 differs): replace or remove it.")
    return archive
