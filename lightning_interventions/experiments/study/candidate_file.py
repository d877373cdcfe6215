"""A candidate's checkpoint, whose checksum ties its content to its study, its seed and its setting."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lightning_interventions.checkpoints.model_state import stored_masks
from lightning_interventions.checkpoints.reading import read_checkpoint
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common.stored import reading
from lightning_interventions.files import json_digest
from lightning_interventions.reproducibility.digest import digest

CHECKSUM = "candidate_sha256"


@dataclass(frozen=True)
class CandidateFile:
    path: Path
    owner: str
    """A hash of the study's baseline, the seed and the setting."""
    may_lack_checksum: bool
    """Format 1 had only the `weights_sha256` of the candidate's record."""

    def encode(self, checkpoint: dict[str, Any]) -> bytes:
        torch.save(checkpoint | {CHECKSUM: self._checksum(checkpoint)}, content := io.BytesIO())
        return content.getvalue()

    def load(self) -> dict[str, Any]:
        checkpoint = read_checkpoint(self.path)
        with reading(self.path):
            checksum = self._checksum(checkpoint)
        if checkpoint.get(CHECKSUM, checksum if self.may_lack_checksum else None) != checksum:
            raise self.not_as_stored()
        return checkpoint

    def not_as_stored(self) -> InterventionError:
        return InterventionError(
            f"{self.path} was edited, or belongs to another candidate: it does not match its checksum. Restore it "
            "from a copy, or move it away to have the candidate trained again."
        )

    def _checksum(self, checkpoint: dict[str, Any]) -> str:
        entries = [*checkpoint["state_dict"].items(), *stored_masks(checkpoint).items()]
        tensors = [[name, digest([value])] for name, value in entries if isinstance(value, torch.Tensor)]
        return json_digest([self.owner, checkpoint["candidate"], tensors])
