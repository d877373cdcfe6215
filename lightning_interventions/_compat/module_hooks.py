"""torch has no public way to list a module's hooks."""

from torch import nn

from .checks import private, private_import


def count_forward_hooks(module: nn.Module) -> int:
    """The hooks that run before or after `module`'s forward, with those that are registered for every module."""
    own = (private(module, name) for name in ("_forward_pre_hooks", "_forward_hooks"))
    names = ("_global_forward_pre_hooks", "_global_forward_hooks")
    return sum(map(len, (*own, *(private_import("torch.nn.modules.module", name) for name in names))))
