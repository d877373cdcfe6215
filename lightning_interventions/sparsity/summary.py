"""How sparse a model really is."""

from torch import nn

from .bits import count_true
from .masks import weights


def sparsity(model: nn.Module) -> float:
    """The share of inactive positions among the masked weights; 0 if there is no mask."""
    present = [mask for weight in weights(model) if (mask := weight.mask) is not None]
    size = sum(mask.numel() for mask in present)
    return (size - sum(map(count_true, present))) / max(size, 1)


def zero_share(model: nn.Module) -> float:
    """The share of all the parameters, masked or not, that are exactly zero."""
    parameters = [weight.parameter for weight in weights(model)]
    size = sum(parameter.numel() for parameter in parameters)
    return (size - sum(int(parameter.count_nonzero()) for parameter in parameters)) / max(size, 1)


def sparsity_table(model: nn.Module) -> str:
    """A line for each masked weight, and their total."""
    layers = [
        (weight.name, "x".join(map(str, mask.shape)), mask.numel(), count_true(mask))
        for weight in weights(model)
        if (mask := weight.mask) is not None
    ]
    layers.append(("total", "", sum(layer[2] for layer in layers), sum(layer[3] for layer in layers)))
    rows = [("weight", "shape", "size", "active", "sparsity")]
    rows += [
        (name, shape, f"{size:,}", f"{active:,}", f"{(size - active) / max(size, 1):.2%}")
        for name, shape, size, active in layers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
