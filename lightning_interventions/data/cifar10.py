"""CIFAR-10 (Krizhevsky, 2009), from its official archive."""

from pathlib import Path

import torch
from filelock import FileLock
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import check_integrity, extract_archive

from lightning_interventions.errors import InterventionError
from lightning_interventions.files import require_writable

from .download import DownloadError, download
from .images import ImageData, Split
from .subsets import balanced_subset

MEAN = (0.4914, 0.4822, 0.4465)
DEVIATION = (0.2470, 0.2435, 0.2616)


def load_cifar10(
    root: str | Path, train_size: int | None = None, test_size: int | None = None, url: str | None = None
) -> ImageData:
    """Read CIFAR-10 under `root`, downloading it first, from `url` or its home, if it is not there."""
    root = Path(root)
    if not _is_unpacked(root):
        require_writable(root)
        with FileLock(root / ".cifar10.lock"):  # parallel jobs wait here, then find the files
            if not _is_unpacked(root):
                extract_archive(_archive(root, url or CIFAR10.url), root)
    splits = []
    for is_train, size, key in ((True, train_size, "data.train_size"), (False, test_size, "data.test_size")):
        source = CIFAR10(root, train=is_train)
        split = Split(torch.from_numpy(source.data).contiguous(), torch.tensor(source.targets))
        splits.append(split.take(balanced_subset(split.labels, size, key)))
    return ImageData(splits[0], splits[1], source.classes, MEAN, DEVIATION)


def _is_unpacked(root: Path) -> bool:
    files = [*CIFAR10.train_list, *CIFAR10.test_list, (CIFAR10.meta["filename"], CIFAR10.meta["md5"])]
    return all(check_integrity(root / CIFAR10.base_folder / name, md5) for name, md5 in files)


def _archive(root: Path, url: str) -> Path:
    archive = root / CIFAR10.filename
    if not archive.exists():
        try:
            download(url, archive, CIFAR10.tgz_md5)
        except DownloadError as error:
            raise InterventionError(
                f"Cannot download CIFAR-10 from {url} ({error}): put {archive.name} in {root.absolute()}, "
                "or add experiment=quickstart, which needs no download."
            ) from error
    elif not check_integrity(archive, CIFAR10.tgz_md5):
        raise InterventionError(f"{archive} is not the CIFAR-10 archive (its MD5 differs): replace or remove it.")
    return archive
