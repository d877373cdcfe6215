"""How far estimates on one held-out sample can be from the truth, all at once (Hoeffding and a union bound)."""

import math

from lightning_interventions.arguments import require_integer, require_number
from lightning_interventions.errors import InterventionError


def accuracy_radius(accuracies: int, examples: int, delta: float = 0.05) -> float:
    """`sqrt(ln(2J / delta) / 2n)`: with probability `1 - delta`, all `J` estimates are this close to the truth.

    `examples` counts independent inputs; more noise draws on the same inputs do not add to it.

    >>> round(accuracy_radius(31, 4000), 6)
    0.029839
    """
    require_integer("accuracies", accuracies, least=1)
    require_integer("examples", examples, least=1)
    return math.sqrt(math.log(2 * accuracies / require_probability("delta", delta)) / (2 * examples))


def contrast_radius(contrasts: int, examples: int, delta: float = 0.05) -> float:
    """The same for paired differences declared in advance, which span -1 to 1 and so have twice the radius."""
    require_integer("contrasts", contrasts, least=1)
    return 2 * accuracy_radius(contrasts, examples, delta)


def require_probability(name: str, value: float) -> float:
    if require_number(name, value, at_most=1) in (0, 1):
        raise InterventionError(f"`{name}` must lie strictly between 0 and 1, not be {value!r}.")
    return float(value)
