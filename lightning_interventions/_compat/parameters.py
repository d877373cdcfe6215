"""Signs that torch leaves on parameters, optimizers and schedulers."""

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, SequentialLR

from .checks import private


def is_sharded(parameter: nn.Parameter) -> bool:
    """By DTensor, DeepSpeed or FSDP. Lightning's sharding strategies are recognised by their names before this."""
    return any(hasattr(parameter, sign) for sign in ("device_mesh", "ds_id", "_fsdp_flattened"))


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether Lightning leaves the gradients scaled for this optimizer, as it does for a fused one."""
    if not optimizer.defaults.get("fused"):
        return bool(vars(optimizer).get("_step_supports_amp_scaling"))
    return bool(private(optimizer, "_step_supports_amp_scaling"))


def inner_schedulers(scheduler: object) -> list[LRScheduler]:
    return list(private(scheduler, "_schedulers")) if isinstance(scheduler, SequentialLR | ChainedScheduler) else []
