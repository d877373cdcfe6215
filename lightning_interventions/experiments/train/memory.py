"""Refuses a run that cannot fit in the host's memory, before it decodes an image or makes a weight."""

from lightning_interventions.experiments.common.data import DigitsConfig, FolderConfig
from lightning_interventions.memory import available_memory, require_memory
from lightning_interventions.models.resnet import activations_per_image, convolution_weights
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.feedback import FeedbackRule
from lightning_interventions.strategy.devices.hardware import Hardware

from .builders import calibration_examples
from .config import TrainConfig

FLOAT_BYTES = 4
# The backward pass needs each convolution's output and each ReLU's.
FLOATS_PER_ACTIVATION = 2
# A weight, its gradient and its momentum.
FLOATS_PER_WEIGHT = 3


def require_run_fits(config: TrainConfig, rule: Rule, hardware: Hardware) -> None:
    """It counts only what a step must hold, so that no run which fits is refused. A GPU reports its own limit."""
    data = config.data
    size, images = (8, 1437) if isinstance(data, DigitsConfig) else (32, 50_000)
    if isinstance(data, FolderConfig):
        size, images = data.size, config.batch_size
    # On a GPU's host, the weights are only made and the first pass run.
    copies = 2 if hardware.gpus else FLOATS_PER_WEIGHT * config.hardware.devices
    weights = convolution_weights(config.depth) * (copies + isinstance(rule, FeedbackRule))
    batch = calibration_examples(config, rule) if hardware.gpus else config.batch_size
    batch = min(batch, data.train_size or images)
    image_floats = FLOATS_PER_ACTIVATION * activations_per_image(config.depth, size)
    if isinstance(data, FolderConfig) and FLOAT_BYTES * (weights + batch * image_floats) > available_memory():
        batch = min(batch, data.count_training_images())
    require_memory(
        FLOAT_BYTES * (weights + batch * image_floats),
        f"A ResNet-{config.depth} on batches of {batch:,} images of {size} x {size} pixels",
        "lower depth, data.size or batch_size (accumulate=N adds up N smaller batches)",
    )
