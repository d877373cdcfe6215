"""A study's folder. Each candidate is filed under its own setting, so a rerun finds whatever is finished."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import Config, changes, keys_apart_from
from lightning_interventions.experiments.common.own_folder import require_own, start_afresh
from lightning_interventions.files import as_stored, atomic_write, json_digest, read_json, write_json

from .candidates import Candidate
from .config import baseline_keys
from .results import FORMAT_VERSION, RESULTS

MANIFEST = "baseline.json"


@dataclass(frozen=True)
class Store:
    path: Path
    config: Config

    def claim(self, manifest: dict[str, Any]) -> dict[str, Any]:
        """The manifest of the study that is already here, or else `manifest`. Another study's folder is refused."""
        file = self.path / MANIFEST
        require_own(self.path, MANIFEST, ("candidates",))
        if file.exists() and self.config["fresh"]:
            start_afresh(self.path, (RESULTS, "candidates", MANIFEST))
        elif file.exists() and "fingerprint" not in read_json(file, FORMAT_VERSION):
            raise InterventionError(f"{file} is not a study's: choose another out=.")
        if not any(self.path.glob("candidates/*/*.ckpt")) and not (self.path / RESULTS).exists():
            write_json(file, {"format_version": FORMAT_VERSION, "keys": baseline_keys(self.config)} | manifest)
        earlier = read_json(file, FORMAT_VERSION)
        before, now = (
            keys | {"the device": each["hardware"]["device"]}
            for keys, each in ((earlier["keys"], earlier), (baseline_keys(self.config), manifest))
        )
        if (changed := changes(before, now)) or earlier["fingerprint"] != manifest["fingerprint"]:
            raise InterventionError(
                f"{self.path} holds a study of another baseline ({'; '.join(changed) or 'the model or data differs'}): "
                "choose another out=, or add fresh=true to set it aside."
            )
        if (latest := earlier.get("resumed_with", earlier["source"]))["sha256"] != manifest["source"]["sha256"]:
            if not self.config["resume"]:
                raise InterventionError(
                    f"The source code has changed since the study in {self.path} began: add resume=true to keep "
                    "its candidates all the same, or fresh=true to set them aside and start again."
                )
            earlier["resumed_with"] = latest | manifest["source"]
            write_json(file, earlier)
        return earlier

    def checkpoint(self, candidate: Candidate) -> Path:
        return self.path / "candidates" / f"seed-{candidate.seed}" / f"{candidate.name}.ckpt"

    def read(self, candidate: Candidate) -> dict[str, Any] | None:
        if not (self._record(candidate).exists() and self.checkpoint(candidate).exists()):
            return None
        return read_json(self._record(candidate), FORMAT_VERSION)["candidate"]

    def write(self, candidate: Candidate, record: dict[str, Any], checkpoint: bytes | None) -> dict[str, Any]:
        """Returns the record as `read` will."""
        if checkpoint is not None:
            with atomic_write(self.checkpoint(candidate)) as file:
                file.write(checkpoint)
        write_json(self._record(candidate), {"format_version": FORMAT_VERSION, "candidate": record})
        return as_stored(record)

    def _record(self, candidate: Candidate) -> Path:
        """Other measurements of the same weights get a file of their own."""
        measures = keys_apart_from({key: self.config[key] for key in ("stress", "challenge", "certificate")}, ())
        return self.checkpoint(candidate).with_suffix(f".{json_digest(measures)[:8]}.json")
