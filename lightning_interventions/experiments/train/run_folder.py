"""A run's folder: whose it is, and whether the run in it may go on."""

from pathlib import Path
from typing import Any

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.checks import changes
from lightning_interventions.experiments.common.own_folder import start_afresh
from lightning_interventions.files import read_json, write_json
from lightning_interventions.strategy.resume.checkpoint_io import AtomicCheckpointIO

from .config import identity
from .run_files import FORMAT_VERSION, MANIFEST, RECORD

OWN_FILES = (RECORD, "checkpoints", "metrics.csv", "tensorboard", MANIFEST)


class RunFolder:
    """`run.json` holds the run's manifest: its config, data, source and execution path, from its first start."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoints" / "last.ckpt"
        self.record = path / RECORD
        self.metrics = path / "metrics.csv"
        self._manifest = path / MANIFEST

    def read_manifest(self) -> dict[str, Any]:
        return read_json(self._manifest, FORMAT_VERSION)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_json(self._manifest, {"format_version": FORMAT_VERSION} | manifest)

    def earlier_manifest(self, manifest: dict[str, Any]) -> dict[str, Any] | None:
        """The manifest of the same run, if it has left results here. Any other run's results are refused."""
        config = manifest["config"]
        if config["fresh"] and self._manifest.exists():
            start_afresh(self.path, OWN_FILES)
        if not self._manifest.exists() and (found := self._own_files()):
            raise InterventionError(
                f"{self.path} holds {found[0].name} but no run.json, so it is not this run's: choose another out=."
            )
        if not (self.checkpoint.exists() or self.record.exists()):
            return None
        earlier = self.read_manifest()
        differences = _differences(earlier, manifest)
        if not differences and not self.record.exists():  # someone may have copied another checkpoint here
            saved = AtomicCheckpointIO().load_checkpoint(self.checkpoint, weights_only=True)
            differences = _differences(saved["run"], manifest) if "run" in saved else ["train.py did not save it"]
        if differences:
            raise InterventionError(
                f"{self.path} holds another run ({'; '.join(differences)}): choose another out=, "
                "or add fresh=true to set it aside."
            )
        latest = (earlier["resumes"] or [earlier])[-1]
        if latest["source"]["sha256"] != manifest["source"]["sha256"] and not config["resume"]:
            raise InterventionError(
                f"The source code has changed since the run in {self.path} "
                f"{'finished' if self.record.exists() else 'began'}: add resume=true to keep it all the same, "
                "or fresh=true to set it aside and start again."
            )
        return earlier

    def _own_files(self) -> list[Path]:
        return [self.path / name for name in OWN_FILES if (self.path / name).exists()]


def _differences(earlier: dict[str, Any], manifest: dict[str, Any]) -> list[str]:
    changed = changes(identity(earlier["config"]), identity(manifest["config"]))
    if not changed and any(earlier["data"][key] != manifest["data"][key] for key in ("fingerprint", "classes")):
        return [f"the data was {_describe(earlier['data'])} and is {_describe(manifest['data'])}"]
    return changed


def _describe(data: dict[str, Any]) -> str:
    return f"{data['train_images']} + {data['test_images']} images with fingerprint {data['fingerprint'][:12]}"
