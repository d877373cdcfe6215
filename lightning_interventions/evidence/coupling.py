"""Two networks on the same inputs and the same noise draws: how far apart they can be."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_interventions.arguments import require_number
from lightning_interventions.errors import InterventionError

from .chains import Draws, as_rows, checked_draws, layers_of
from .measuring import margins
from .norms import operator_norm

Level = float | tuple[float, float]
"""One noise level for both networks, or one for each."""


@dataclass(frozen=True)
class Coupling:
    """Each tensor has a value for each example. The gaps bound the sample; add a radius for the population."""

    bound: Tensor
    """On the 2-norm of the difference of the logits."""
    distance: Tensor
    """The largest difference of any logit, as measured."""
    margins: Tensor
    """The first network's, under the draws."""

    def accuracy_gap(self, threshold: float | None = None) -> float:
        """A bound on the difference of the accuracies: `P(|m| <= 2t) + E[D] / t`.

        With no threshold `t`, it is `P(|m| <= 2 max D)`.
        """
        if threshold is None:
            return self._share_within(float(self.distance.max()))
        return self._share_within(_positive("threshold", threshold)) + float(self.distance.mean()) / threshold

    def ramp_gap(self, width: float) -> float:
        """A bound on the difference of the means of `clamp(margin / width, 0, 1)`."""
        return 2 * float(self.distance.mean()) / _positive("width", width)

    def _share_within(self, distance: float) -> float:
        return int((self.margins.abs() <= 2 * distance).sum()) / len(self.margins)


def couple(
    first: nn.Module,
    second: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    draws: Draws,
    *,
    sigma: Level = 0.0,
    xi: Level = 0.0,
) -> Coupling:
    """Compare two networks of the same widths, which may differ in parameters, damping, activation and noise."""
    layers, others = layers_of(first), layers_of(second)
    shapes = [[tuple(layer.weight.shape) for layer in each] for each in (layers, others)]
    if shapes[0] != shapes[1]:
        raise InterventionError(f"The two networks differ in form: their layers are {shapes[0]} and {shapes[1]}.")
    (sigma, other_sigma), (xi, other_xi) = _pair("sigma", sigma), _pair("xi", xi)
    inputs = as_rows(layers, inputs)
    at_input, *hidden = checked_draws(layers, draws, len(inputs))
    own, other = inputs + xi * at_input, inputs + other_xi * at_input
    bound = abs(xi - other_xi) * at_input.norm(dim=1)
    # The head is a layer with no activation, damping or noise, so one recurrence serves all.
    for layer, twin, draw in zip(layers, others, [*hidden, torch.zeros(len(inputs), 1)], strict=True):
        drive = twin.drive(other)
        response = twin.activation(drive)
        parameters = operator_norm(layer.weight - twin.weight) * other.norm(dim=1) + (layer.bias - twin.bias).norm()
        bound = (
            layer.damping * (layer.norm * bound + parameters + (layer.activation(drive) - response).norm(dim=1))
            + abs(layer.damping - twin.damping) * response.norm(dim=1)
            + abs(layer.damping * sigma - twin.damping * other_sigma) * draw.norm(dim=1)
        )
        own = layer.damping * (layer.activation(layer.drive(own)) + sigma * draw)
        other = twin.damping * (response + other_sigma * draw)
    return Coupling(bound, (own - other).abs().amax(1), margins(own, labels))


def _pair(name: str, level: Level) -> tuple[float, float]:
    first, second = level if isinstance(level, tuple | list) else (level, level)
    return require_number(name, first), require_number(name, second)


def _positive(name: str, value: float) -> float:
    if require_number(name, value) == 0:
        raise InterventionError(f"`{name}` must be above zero.")
    return value
