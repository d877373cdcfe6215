"""Forward and backward as one CUDA graph, behind an ordinary differentiable loss.

A replay computes the gradients at once; `loss.backward()` then only hands them out. So the optimizer,
clipping, accumulation and Lightning's hooks all stay outside the graph, and work as usual.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_interventions._compat.autograd import multiply_all
from lightning_interventions.layers.structure import structure_version
from lightning_interventions.reproducibility.preserve import preserve_state

Step = Callable[[], tuple[Tensor, ...]]
Capture = Callable[[Step], tuple[Callable[[], None], tuple[Tensor, ...]]]
"""From a step, a function that replays it and the tensors into which each replay writes."""

WARM_UP_STEPS = 3


def capture_cuda(step: Step) -> tuple[Callable[[], None], tuple[Tensor, ...]]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    # A capture that fails does not leave its stream, so this block does.
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            step()
        with _collector_paused(), torch.cuda.graph(graph, stream=side):
            outputs = step()
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay, outputs


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an earlier run's graph in the middle of a capture would spoil the capture."""
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass
class _Graph:
    inputs: Tensor
    labels: Tensor
    reached: list[int]
    """The positions of the parameters that get a gradient."""
    replay: Callable[[], None]
    outputs: tuple[Tensor, ...]


class GraphedLoss:
    """`model`'s cross-entropy and logits, from one graph for each batch shape."""

    def __init__(self, model: nn.Module, capture: Capture = capture_cuda) -> None:
        self._model = model
        self._capture = capture
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._graphs: dict[torch.Size, _Graph] = {}
        self._version = structure_version()

    def __call__(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if self._version != structure_version():
            self._graphs.clear()
        if inputs.shape not in self._graphs:
            self._graphs[inputs.shape] = self._record(inputs.clone(), labels.clone())
            self._version = structure_version()
        graph = self._graphs[inputs.shape]
        graph.inputs.copy_(inputs)
        graph.labels.copy_(labels)
        graph.replay()
        loss, logits, *gradients = graph.outputs
        by_position = dict(zip(graph.reached, gradients, strict=True))
        return _Precomputed.apply(loss, by_position, *self._parameters.values()), logits.clone()

    def _record(self, inputs: Tensor, labels: Tensor) -> _Graph:
        reached: list[int] = []

        def step() -> tuple[Tensor, ...]:
            # Fresh leaves on the same memory: autograd ties a real parameter to the default stream,
            # which a capture may not wait for.
            leaves = {name: p.detach().requires_grad_() for name, p in self._parameters.items()}
            logits = torch.func.functional_call(self._model, leaves, inputs)
            loss = functional.cross_entropy(logits, labels)
            gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
            # Feedback weights get no gradient, and nor does a parameter that the rule leaves out.
            reached[:] = [index for index, gradient in enumerate(gradients) if gradient is not None]
            return loss.detach(), logits.detach(), *(gradients[index] for index in reached)

        with preserve_state(self._model):
            return _Graph(inputs, labels, reached, *self._capture(step))


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: dict[int, Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.count = gradients, len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        # The product is also a copy, so no `.grad` aliases memory that the next replay overwrites.
        scaled = dict(zip(ctx.gradients, multiply_all(list(ctx.gradients.values()), scale), strict=True))
        return None, None, *map(scaled.get, range(ctx.count))
