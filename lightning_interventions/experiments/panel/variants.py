"""Tells apart the runs of a sweep that varied more than the method, depth and seed."""

from collections import defaultdict
from dataclasses import replace

from lightning_interventions.experiments.common.identity import Values

from .records import RunRecord


def named_by_variant(entries: list[RunRecord]) -> list[RunRecord]:
    """Each variant counts as a method of its own, such as `kp lr=0.1`."""
    entries = _with_image_folders(entries)
    variants: dict[str, list[Values]] = defaultdict(list)
    for entry in entries:
        if entry.settings not in variants[entry.position.method]:
            variants[entry.position.method].append(entry.settings)
    everything = [settings for of_method in variants.values() for settings in of_method]
    across = {key for key in _varying(everything) if not key.startswith("method.")}
    keys = {method: sorted(across | _varying(of_method)) for method, of_method in variants.items()}

    def named(entry: RunRecord) -> RunRecord:
        method, settings = entry.position.method, entry.settings
        callbacks = dict.fromkeys(key.split(".")[1] for key in settings if key.startswith("callbacks."))
        has_own = [name for name in callbacks if any(f"callbacks.{name}._target_" not in other for other in everything)]
        values = [f"{key.removeprefix('callbacks.')}={settings[key]}" for key in keys[method] if key in settings]
        name = " ".join([method, *(f"+{name}" for name in has_own), *values])
        return replace(entry, position=entry.position._replace(method=name))

    return list(map(named, entries))


def _with_image_folders(entries: list[RunRecord]) -> list[RunRecord]:
    """Only its path tells one image folder from another. The same images in two places count as one."""
    roots: dict[str, str] = {}

    def located(entry: RunRecord) -> RunRecord:
        root = roots.setdefault(entry.fingerprint, entry.record["config"]["data"]["root"])
        return replace(entry, settings=entry.settings | {"data.root": root})

    return [located(entry) if entry.settings["data.name"] == "folder" else entry for entry in entries]


def _varying(variants: list[Values]) -> set[str]:
    """The keys that have several values. A callback's keys are compared only among the runs that have it."""
    values = defaultdict(set)
    for settings in variants:
        for key, value in settings.items():
            values[key].add(repr(value))

    def is_sometimes_absent(key: str) -> bool:
        owner = f"{'.'.join(key.split('.')[:2])}._target_" if key.startswith("callbacks.") else "epochs"
        return any(key not in settings and owner in settings for settings in variants)

    return {key for key, seen in values.items() if len(seen) > 1 or is_sometimes_absent(key)}
