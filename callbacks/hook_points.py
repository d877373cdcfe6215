"""The question that noise and modulation ask before they act on a LightningModule's default hook points."""

from collections.abc import Iterable, Sequence

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.frozen import frozen_children

from .coordinator import Coordinator


def ask_about_frozen_children(run: Coordinator, sites: Sequence[str] | None, found: Iterable[str]) -> None:
    frozen = frozen_children(run.model, run.trainer.optimizers) if sites is None and run.fitting else {}
    if in_doubt := [name for name in found if name.partition(".")[0] in frozen]:
        others = [name for name in found if name not in in_doubt]
        raise InterventionError(
            f"Nothing in `{in_doubt[0].partition('.')[0]}` is trained, so it may be a teacher to leave alone or a "
            f"backbone to act on. Name the activation modules with `sites`, as in sites={(others or in_doubt)[:2]}."
        )
