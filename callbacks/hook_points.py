"""The hook points at which noise and modulation act in a Trainer's model."""

from collections.abc import Sequence

from torch import nn

from lightning_interventions.activations.selection import find_hook_points
from lightning_interventions.layers.frozen import part_holding, teacher_or_backbone, untrained_parts

from .coordinator import Coordinator


def hook_points(run: Coordinator, sites: Sequence[str] | None, exclude: Sequence[str] | None) -> dict[str, nn.Module]:
    found = find_hook_points(run.model, sites, exclude or ())
    if run.fitting and sites is None and exclude != ():
        parts = untrained_parts(run.model, run.trainer.optimizers)
        in_doubt = [part for name in found if (part := part_holding(name, parts))]
        if in_doubt and not (exclude and len(in_doubt) == len(found)):
            raise teacher_or_backbone(in_doubt[0])
    return found
