"""Private names are looked up through these, so that a release which has moved one fails clearly."""

from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from lightning_interventions.errors import UnsupportedVersionError

_DISTRIBUTIONS = {"hydra": "hydra-core", "lightning_fabric": "pytorch-lightning"}


def private(owner: object, name: str) -> Any:
    """`owner.name`, where `owner` is an object, a class or a module of another package."""
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = owner if isinstance(owner, type) else type(owner)
        is_module = kind.__name__ == "module"
        raise unsupported(
            vars(owner)["__name__"] if is_module else f"{kind.__module__}.{kind.__qualname__}", name
        ) from None


def private_import(module: str, name: str) -> Any:
    try:
        return private(import_module(module), name)
    except ModuleNotFoundError:
        raise unsupported(module, name) from None


def unsupported(owner: str, name: str) -> UnsupportedVersionError:
    """The error for a `name` that is missing from `owner`, a dotted path."""
    package = owner.partition(".")[0]
    try:
        package = f"{package} {version(_DISTRIBUTIONS.get(package, package))}"
    except PackageNotFoundError:  # a user's subclass
        package = "The installed Lightning or torch"
    return UnsupportedVersionError(
        f"{package} has no `{name}` in {owner}, which lightning-interventions relies on. "
        "Upgrade lightning-interventions, or install one of the versions that its README lists."
    )
