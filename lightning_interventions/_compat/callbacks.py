"""What the interventions need from Lightning's own callbacks and from a LightningModule."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .checks import private, require
from .namespaces import callbacks_of, lightning_part
from .wrapping import wrap


def averaged_models(trainer: Any) -> list[nn.Module]:
    kinds = ("WeightAveraging", "StochasticWeightAveraging")  # the first is new in Lightning 2.6
    averagers = callbacks_of(trainer, *(kind for kind in kinds if hasattr(lightning_part(trainer, "callbacks"), kind)))
    return [model for each in averagers if (model := private(each, "_average_model")) is not None]


def adds_batch_norm_epoch(trainer: Any) -> bool:
    """StochasticWeightAveraging adds an epoch that trains nothing, to renew BatchNorm's statistics."""
    averagers = callbacks_of(trainer, "StochasticWeightAveraging")
    return any(private(each, "_model_contains_batch_norm") for each in averagers)


def requires_grad_untoggled(module: Any, parameter: nn.Parameter) -> bool:
    """`requires_grad` as it is outside `toggle_optimizer`."""
    return private(module, "_param_requires_grad_state").get(parameter, parameter.requires_grad)


def skip_early_stopping(stopper: Any, skips: Callable[[], bool]) -> Callable[[], None]:
    """While `skips()`, only a metric that is not finite stops the fit. Returns the function that undoes this."""

    def evaluate(original: Callable[..., Any], current: Any) -> Any:
        return (False, None) if skips() and current.isfinite().all() else original(current)

    return wrap(stopper, "_evaluate_stopping_criteria", evaluate)


def save_last_anyway(checkpointer: Any, step: int) -> None:
    """ModelCheckpoint writes last.ckpt only at a step at which it has saved a best one."""
    require(checkpointer, "_last_global_step_saved", "_last_checkpoint_saved")
    checkpointer._last_global_step_saved = step
    checkpointer._last_checkpoint_saved = ""  # so that save_last="link" writes a file, having none to link to
