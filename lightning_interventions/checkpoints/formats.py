"""The version of what the callbacks store in checkpoints."""

from collections.abc import Mapping
from typing import Any

from lightning_interventions.files import require_known_format

FORMAT_VERSION = 1


def require_readable(stored: Mapping[str, Any]) -> None:
    require_known_format("The stored intervention state", stored["format_version"], FORMAT_VERSION)
