"""Refuses a run that cannot fit in the host's memory, before it decodes an image or makes a weight."""

from lightning_interventions.experiments.common.data import DigitsConfig, FolderConfig
from lightning_interventions.memory import available_memory, require_memory
from lightning_interventions.models.resnet import WIDTHS, activations_per_image, convolution_weights
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.dynamic import DynamicInnovation
from lightning_interventions.strategy.devices.hardware import Hardware

from .builders import calibration_examples
from .config import TrainConfig

# What a step holds for each activation, and its temporaries for each activation of the widest layer. These lie a
# little below the peak resident sizes of real runs, so that a run which fits is not refused.
BYTES_PER_ACTIVATION = {"eager": (10, 24), "tuned": (12, 24), "dynamic": (16, 80)}
# A weight, its gradient and its momentum.
BYTES_PER_WEIGHT = 12


def require_run_fits(config: TrainConfig, rule: Rule, hardware: Hardware) -> None:
    """Under a GPU, the host only makes the weights and runs the first pass. The GPU reports its own limit."""
    data = config.data
    size, images = (8, 1437) if isinstance(data, DigitsConfig) else (32, 50_000)
    if isinstance(data, FolderConfig):
        size, images = data.size, config.batch_size
    batch = min(calibration_examples(config, rule) if hardware.gpus else config.batch_size, data.train_size or images)
    kind = "dynamic" if isinstance(rule, DynamicInnovation) else "eager" if config.execution == "eager" else "tuned"
    held, temporary = BYTES_PER_ACTIVATION[kind]
    image_bytes = held * activations_per_image(config.depth, size) + temporary * WIDTHS[0] * size**2
    weight_bytes = BYTES_PER_WEIGHT * convolution_weights(config.depth) * config.hardware.devices
    # A folder may hold less than a batch. It is listed only if that matters.
    if isinstance(data, FolderConfig) and weight_bytes + batch * image_bytes > available_memory():
        batch = min(batch, data.count_training_images())
    require_memory(
        weight_bytes + batch * image_bytes,
        f"A ResNet-{config.depth} on batches of {batch:,} images of {size} x {size} pixels",
        "lower depth, data.size or batch_size (accumulate=N adds up N smaller batches)",
    )
