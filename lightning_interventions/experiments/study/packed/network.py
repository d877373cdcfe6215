"""The MLP as one flat vector, with its forward and backward passes written out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from lightning_interventions.activations.hook_points import HookPoint, hook_point_of
from lightning_interventions.models.mlp import MLP
from lightning_interventions.sparsity.masks import masks

from .layers import Layer, SparseLayer, layer_for


@dataclass
class _Part:
    linear: nn.Linear
    units: Tensor
    positions: Tensor
    """Where each of the layer's values lies in the flattened weight."""
    layer: Layer
    point: HookPoint | None
    """None for the head."""


class PackedNetwork:
    """A unit with no active path to a logit changes no output and gets no gradient, so it is left out."""

    def __init__(self, network: MLP) -> None:
        self._parts = list(_parts(network))[::-1]
        pieces = [
            piece for p in self._parts for piece in (p.linear.weight.flatten()[p.positions], p.linear.bias[p.units])
        ]
        self.values = torch.cat(pieces).detach()
        self.gradient = torch.zeros_like(self.values)
        values, gradients = (whole.split([len(piece) for piece in pieces]) for whole in (self.values, self.gradient))
        self._weights, self._biases = values[::2], [bias[:, None] for bias in values[1::2]]
        self._weight_gradients, self._bias_gradients = gradients[::2], gradients[1::2]
        self.hidden_units = [part.units for part in self._parts[:-1]]
        self.is_sparse = any(isinstance(part.layer, SparseLayer) for part in self._parts)

    def differentiate(self, inputs: Tensor, targets: Tensor, noise: Sequence[Tensor] | None) -> None:
        """Fill `gradient` for the mean cross-entropy. Every argument is units by examples; `targets` is one-hot."""
        feeds, signals = [inputs], []
        for index, part in enumerate(self._parts):
            values = part.layer.forward(self._weights[index], feeds[-1]).add_(self._biases[index])
            if part.point is None:
                break
            if part.point.activation == "tanh":
                np.tanh(values.numpy(), out=values.numpy())  # several times faster than torch's
            else:
                values.relu_()
            signals.append(values)
            values = values if noise is None else noise[index].add_(values)
            feeds.append(values if part.point.damping == 1 else values * part.point.damping)

        errors = values.softmax(0).sub_(targets).div_(targets.shape[1])
        for index in reversed(range(len(self._parts))):
            layer = self._parts[index].layer
            layer.gradient(errors, feeds[index], self._weight_gradients[index])
            torch.sum(errors, 1, out=self._bias_gradients[index])
            if index and (point := self._parts[index - 1].point):
                errors = _through(point, layer.backward(self._weights[index], errors), signals[index - 1])

    @torch.no_grad()
    def unpack(self) -> None:
        """Write the values back into the network's own parameters."""
        for part, weights, biases in zip(self._parts, self._weights, self._biases, strict=True):
            part.linear.weight.view(-1)[part.positions] = weights
            part.linear.bias[part.units] = biases[:, 0]


def _through(point: HookPoint, errors: Tensor, signal: Tensor) -> Tensor:
    if point.damping != 1:
        errors.mul_(point.damping)
    if point.activation == "tanh":
        return torch.ops.aten.tanh_backward.default(errors, signal)
    return torch.ops.aten.threshold_backward.default(errors, signal, 0)


def _parts(network: MLP) -> Iterator[_Part]:
    """From the head backwards, since that is how it becomes known which units matter."""
    modules, units = list(network.layers), None
    for index in range(len(modules) - 1, -1, -2):
        linear = modules[index]
        assert isinstance(linear, nn.Linear)
        mask = masks(linear).get("weight", torch.ones_like(linear.weight, dtype=torch.bool))
        point = None if units is None else hook_point_of(modules[index + 1]) or HookPoint()
        units = torch.arange(len(mask)) if units is None else units
        feeding = mask[units].any(0).nonzero()[:, 0] if index else torch.arange(mask.shape[1])
        layer = layer_for(mask[units][:, feeding])
        yield _Part(linear, units, (units[:, None] * mask.shape[1] + feeding)[layer.stored], layer, point)
        units = feeding
