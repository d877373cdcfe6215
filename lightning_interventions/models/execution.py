"""Puts any network on an execution path."""

from functools import partial

from torch import nn

from lightning_interventions.execution.kernels import compile_kernel
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.kernels.layers import use_kernels
from lightning_interventions.rules.base import rule_of
from lightning_interventions.rules.products import use_matmul

from .mlp import MLP
from .resnet import NormRelu
from .vit import TransformerBlock, ViT


def use_path(network: nn.Module, path: ExecutionPath, batch_size: int) -> None:
    """Give a converted network the path's memory layout and kernels. A layer that they do not serve runs as before."""
    compiler = partial(compile_kernel, batch_size=batch_size, memory_format=path.memory_format)
    use_path_in_layers(network, path)
    rule_of(network).kernels = path.load_kernels()
    rule_of(network).compile(compiler if path.compiled else None)


def use_path_in_layers(network: nn.Module, path: ExecutionPath) -> None:
    """The same for a network that may have no rule."""
    network.to(memory_format=path.memory_format)
    kernels = path.load_kernels()
    for module in network.modules():
        if type(module) is nn.Conv2d:  # a subclass may pad or standardise in a way of its own
            use_kernels(module, kernels)
        elif isinstance(module, NormRelu):
            module.fused = kernels.norm_relu if kernels else None
        elif isinstance(module, TransformerBlock):
            module.fused = kernels.attend if kernels else None
    if isinstance(network, MLP | ViT) and path.fused_optimizer:
        for layer in network.modules():
            use_matmul(layer)
    if path.sparse_kernels:
        from lightning_interventions.kernels.sparse.models import mark_layers  # importing Numba takes a second

        mark_layers(network)
