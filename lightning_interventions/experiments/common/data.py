"""The `data` group of a config. It imports torch only when the images are loaded."""

import re
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator
from typing_extensions import override

from lightning_interventions import data as sources
from lightning_interventions.errors import InterventionError

from .config import Count, Fraction, PathText, Section
from .identity import Values
from .provenance import current_sweep

if TYPE_CHECKING:
    from lightning_interventions.data import ImageData, ImageDataModule

OPERATIONAL_DATA_KEYS: tuple[str, ...] = ("data.root", "data.url", "data.max_overlap")
"""They do not affect the result. The data's fingerprint is compared instead of its place."""


class _ImageConfig(Section):
    train_size: Count | None = None
    test_size: Count | None = None
    augment: bool
    flip: bool
    max_overlap: Fraction = 0.01

    @model_validator(mode="before")
    @classmethod
    def _default_flip(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("flip") is not None:
            return given
        return given | {"flip": given.get("augment") is True and given.get("name") != "folder"}

    def datamodule(self, batch_size: int, seed: int) -> "ImageDataModule":
        """A sweep's worker keeps the decoded images for its next job."""
        images = self.load() if (sweep := current_sweep()) is None else _load_once(self, sweep)
        return sources.ImageDataModule(images, batch_size, seed, self.augment, self.flip, self.max_overlap)

    def load(self) -> "ImageData":
        raise NotImplementedError

    def location(self) -> Values:
        """What tells one image folder's results from another's, before their images are read."""
        return {}


class DigitsConfig(_ImageConfig):
    name: Literal["digits"]

    @override
    def load(self) -> "ImageData":
        return sources.load_digits(self.train_size, self.test_size)


class Cifar10Config(_ImageConfig):
    name: Literal["cifar10"]
    root: PathText
    url: str | None = None

    @model_validator(mode="after")
    def _url_has_a_scheme(self) -> Self:
        """Without one it could not be fetched, and a password in it would not be recognised and hidden."""
        if self.url and not re.match(r"\w+:/", self.url):
            raise InterventionError("data.url must begin with https://, http://, ftp:// or file://.")
        return self

    @override
    def load(self) -> "ImageData":
        return sources.load_cifar10(self.root, self.train_size, self.test_size, self.url)


class FolderConfig(_ImageConfig):
    name: Literal["folder"]
    root: PathText
    size: Annotated[int, Field(ge=8, le=2048)] = 32

    @model_validator(mode="before")
    @classmethod
    def _has_root(cls, given: Any) -> Any:
        if isinstance(given, dict) and not given.get("root"):
            raise InterventionError("Set data.root to the folder that holds the images, with a folder for each class.")
        return given

    @override
    def load(self) -> "ImageData":
        return sources.load_folder(self.root, self.size, self.train_size, self.test_size)

    def count_training_images(self) -> int:
        from lightning_interventions.data.layout import find_layout

        return sum(map(len, find_layout(Path(self.root).expanduser()).train.values()))

    @override
    def location(self) -> Values:
        return {"data.root": str(Path(self.root).expanduser().resolve())}


ImageDataConfig = Annotated[Cifar10Config | FolderConfig | DigitsConfig, Field(discriminator="name")]


def without_default_flip(identity: Values) -> Values:
    """In the first release `data.augment` decided the mirroring too. Results that still do so keep their identity."""
    is_default = identity.get("data.flip") == identity.get("data.augment")
    return {key: value for key, value in identity.items() if key != "data.flip" or not is_default}


@lru_cache(maxsize=1)
def _load_once(config: _ImageConfig, sweep: str) -> "ImageData":
    return config.load()
