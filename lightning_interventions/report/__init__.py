"""The toolkit of reports: blocks, tables, figures and HTML. Each command builds its own page from these."""

from importlib import import_module
from typing import Any

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    # The function belongs with the commands, which this package does not import.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("lightning_interventions.experiments.reporting"), name)


def __dir__() -> list[str]:
    return __all__
