"""Reads the gate's thresholds."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any


@cache
def thresholds() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
