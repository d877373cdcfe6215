"""Marks the convolutions of a model that are to run on the kernels. It does not import Numba."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_interventions.activations.hook_points import own_forward

from .interface import Kernels


def use_kernels(layer: nn.Conv2d, kernels: Kernels | None) -> None:
    """A learning rule that has taken over the layer's `forward` asks `on_kernels` itself."""
    vars(layer)["kernels"] = kernels
    if kernels is not None and "forward" not in vars(layer):
        vars(layer)["forward"] = partial(plain_forward, layer)


def on_kernels(layer: nn.Module, x: Tensor, feedback: Tensor | None = None) -> Tensor | None:
    """`layer(x)`, or None if the layer is not marked or the kernels do not serve it."""
    marks = layer.__dict__  # torch 2.7 cannot trace vars()
    if (sparse := marks.get("sparse_kernels")) and (output := sparse(layer, x, feedback)) is not None:
        return output
    kernels = marks.get("kernels")
    return None if kernels is None else kernels.convolve(layer, x, feedback)


def has_plain_forward(module: nn.Module) -> bool:
    """Whether the module computes its class's function, on the kernels or not. A hook point does not count."""
    forward = own_forward(module)
    return forward is None or (isinstance(forward, partial) and forward.func is plain_forward)


def plain_forward(layer: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The layer's own function, with autograd's gradient."""
    output = on_kernels(layer, input)
    return type(layer).forward(layer, input, *args, **kwargs) if output is None else output
