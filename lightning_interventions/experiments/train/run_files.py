"""The names and format of a run's JSON files, and the seal on its record. Imports no torch."""

from typing import Any

from lightning_interventions.files import json_digest

FORMAT_VERSION = 1
MANIFEST = "run.json"
RECORD = "record.json"
SEAL = "record_sha256"


def seal_of(record: dict[str, Any]) -> str:
    return json_digest({key: value for key, value in record.items() if key != SEAL})
