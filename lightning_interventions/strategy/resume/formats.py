"""The strategy's part of a checkpoint, and how its earlier versions are read."""

from collections.abc import Mapping
from typing import Any

from lightning_interventions.files import require_known_format
from lightning_interventions.reproducibility.digest import digest

CHECKPOINT_KEY = "intervention_strategy"
FORMAT_VERSION = 2


def strategy_part(checkpoint: Mapping[str, Any], path: object) -> dict[str, Any] | None:
    """In the present format, or None if another strategy saved the checkpoint."""
    if (saved := checkpoint.get(CHECKPOINT_KEY)) is None:
        return None
    require_known_format(path, saved["format_version"], FORMAT_VERSION)
    if saved["format_version"] == 1:
        return saved | {"experiment": None, "ranks": [rank and _from_version_1(rank) for rank in saved["ranks"]]}
    return saved


def _from_version_1(rank: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept a fingerprint of an epoch's first batch only, and each loader's state as of the save."""
    old, build = rank["loader"], {"epoch": rank["reloaded_at"], "random": None}
    is_next_epochs = rank["stage"] == "epoch" and old["epoch"] == rank["epoch"]
    delivered = 0 if is_next_epochs else rank["batches"]
    has_read_ahead = old["own"] and max(old["at_fetch"], default=-1) >= delivered
    is_mid_epoch = rank["stage"] != "epoch" and not rank["is_last_batch"]
    lost_batch = "release 0.1.0 saved the training loader's state after it had read one batch ahead"
    loader = {key: old[key] for key in ("epoch", "starts_workers", "sampler_seeds", "at_iter")} | {
        "build": build,
        "draws": old["at_fetch"],
        "cycles": {index: [index] for index in old["at_fetch"]},
        "fingerprints": {},
        "first_batch": None if is_next_epochs or old["first_batch"] == digest([]) else old["first_batch"],
        "anchors": [{"index": delivered, "states": old["own"], "cycled": []}] if old["own"] else [],
        "dataset_epochs": [],
        "dataset_epochs_now": [],
        "start": None,
        "end": None,
        "delivered": delivered,
        "length": None,
    }
    validation = {"build": build, "reloaded_at": rank["reloaded_at"], "has_run": rank["validation_workers"]}
    return {key: value for key, value in rank.items() if key not in ("reloaded_at", "validation_workers")} | {
        "loader": loader,
        "validation": validation | {"generators": [], "states": []},
        "inexact": rank["inexact"] or (lost_batch if has_read_ahead and is_mid_epoch else None),
    }
