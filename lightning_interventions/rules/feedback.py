"""The base of rules that send the error back layer by layer, through a matrix other than the weight."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions.layers.feedback import feedback_name
from lightning_interventions.reproducibility.streams import stream

from .base import Rule
from .bypasses import require_no_bypass
from .layers import Layer, Parts
from .products import through_feedback


class FeedbackRule(Rule):
    """Subclass this and define `feedback`. Shortcuts and normalisation keep their local Jacobians."""

    def feedback(self, layer: Layer) -> Tensor:
        """The tensor, of the weight's shape, that carries the error back through `layer`."""
        raise NotImplementedError

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        super().attach(model, parts, seed)
        for layer in parts.layers.values():
            vars(layer)["forward"] = partial(self._forward, layer)
        self._is_checked = False
        model.register_forward_hook(self._check_first_pass)

    def _check_first_pass(self, model: nn.Module, args: Any, output: Any) -> None:
        if not self._is_checked and self.enabled and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            require_no_bypass(output, self.parts.parameters)
            self._is_checked = True

    def _forward(self, layer: Layer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.enabled and torch.is_grad_enabled():
            return through_feedback(layer, self.feedback(layer), input, *args, **kwargs)
        plain: Any = type(layer).forward
        return plain(layer, input, *args, **kwargs)


class TwinRule(FeedbackRule):
    """Gives each weight a twin: an independent Gaussian draw with the weight's root mean square."""

    twins_learn: bool

    @override
    def feedback(self, layer: Layer) -> Tensor:
        return getattr(layer, feedback_name("weight"))

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        super().attach(model, parts, seed)
        feedback_weights: dict[Tensor, Tensor] = {}  # tied weights share one
        for name, layer in parts.layers.items():
            if layer.weight not in feedback_weights:
                feedback_weights[layer.weight] = self._draw_twin(layer.weight, stream(seed, "feedback", name))
            twin = feedback_weights[layer.weight]
            if isinstance(twin, nn.Parameter):
                layer.register_parameter(feedback_name("weight"), twin)
            else:
                layer.register_buffer(feedback_name("weight"), twin)

    def _draw_twin(self, weight: Tensor, generator: torch.Generator) -> Tensor:
        scale = weight.detach().double().square().mean().sqrt().item() or weight[0].numel() ** -0.5
        twin = torch.empty_like(weight).copy_(scale * torch.randn(weight.shape, generator=generator))
        return nn.Parameter(twin, weight.requires_grad) if self.twins_learn else twin
