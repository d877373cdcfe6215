"""One look at the model and the data before any training, which identifies them and finds errors early."""

from typing import Any

import torch

from lightning_interventions.activations.modulation import modulate, modulations
from lightning_interventions.activations.selection import find_hook_points
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence.measuring import accuracy, labelled
from lightning_interventions.experiments.common.config import as_list
from lightning_interventions.experiments.common.provenance import source_revision, versions
from lightning_interventions.files import json_digest
from lightning_interventions.layers.names import as_patterns
from lightning_interventions.reproducibility.digest import digest
from lightning_interventions.reproducibility.streams import seeded
from lightning_interventions.strategy.devices.hardware import Hardware

from .config import StudyConfig
from .evaluation import pruned_parameters
from .fingerprint import all_methods, definition
from .first_step import first_step
from .results import Record
from .tasks import Task


def survey(task: Task, config: StudyConfig, hardware: Hardware) -> Record:
    """What `baseline.json` says of the model, the data and the machine."""
    model = task.seeded_model(0, hardware.device)
    if modulations(model):
        raise InterventionError("The model is already modulated: fold or remove that before a study.")
    pruned_parameters(model, config)
    find_hook_points(model, as_patterns("sites", config.sites))
    for activation in as_list(config.modulation.activation) if config.modulation else ():
        modulate(task.seeded_model(0, hardware.device), activation=activation, sites=config.sites)

    sizes: dict[str, list[int]] = {"train": [], "held_out": []}
    identity: list[Any] = [digest(each for each in model.state_dict().values() if isinstance(each, torch.Tensor))]
    with seeded(0, "data", "survey"):
        for name, batches in (("train", task.batches(0, "survey")), ("held_out", task.held_out(0))):
            for batch in labelled(batches):
                sizes[name].append(len(batch[1]))
                identity.append(digest(batch))
        accuracy(model, [batch], xi=max(config.stress.combined.xi, config.stress.extreme.xi))
    config.require_scoring_batches(len(sizes["train"]))

    is_users, source = config.data.name == "own", source_revision([model])
    identity.append(repr(model))
    if is_users:
        identity += definition(model, task.user_loss)
        source["sha256"] = json_digest([source["sha256"], all_methods(model)])
    return {
        "fingerprint": json_digest(identity),
        "model": type(model if is_users else model.network).__name__,
        "examples": {name: sum(each) for name, each in sizes.items()},
        "data": task.data_record(),
        "source": source,
        "hardware": hardware.record(),
        "versions": versions(),
        "first_step": first_step(task, config, hardware) if is_users else None,
    }
