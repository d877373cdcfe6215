"""The format of `study.json`, and the names that it uses. Imports no torch."""

from typing import Any

Record = dict[str, Any]

FORMAT_VERSION = 1
RESULTS = "study.json"
BASELINE = "pruned"
FAMILIES = ("regrowth", "noise", "modulation", "signed_regrowth")
OUTCOMES = {
    "acute.combined": "combined stress",
    "acute.extreme": "extreme stress",
    "challenged.combined": "combined stress after the challenge",
}


def value(record: Record, path: str) -> Any:
    """The entry at a dotted path, in which a number is an index into a list. None if a step of it is missing."""
    found: Any = record
    for key in path.split("."):
        if found is None:
            return None
        found = found[int(key)] if isinstance(found, list) else found.get(key)
    return found
