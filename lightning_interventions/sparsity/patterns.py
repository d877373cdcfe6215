"""Sparsity patterns: which weights are kept or removed together."""

import re
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from lightning_interventions.errors import InterventionError

from .selection import Ranking


@dataclass(frozen=True)
class Unstructured:
    """Every weight stands alone."""

    def units(self, layer: Ranking) -> Ranking:
        return layer

    def spread(self, kept: Tensor, layer: Ranking) -> Tensor:
        return kept


@dataclass(frozen=True)
class Blocks:
    """Tiles of `rows` outputs by `columns` inputs, ranked by mean score. No `columns` means channels."""

    rows: int
    columns: int | None

    def units(self, layer: Ranking) -> Ranking:
        scores, active = (_tiles(part, layer, self.rows, self.columns) for part in _active_scores(layer, 0.0))
        # On the CPU, so that every device rounds alike; Apple's GPUs have no float64 at all.
        return Ranking(layer.name, scores.cpu().mean((1, 3), dtype=torch.float64), active.any(dim=(1, 3)))

    def spread(self, kept: Tensor, layer: Ranking) -> Tensor:
        columns = self.columns or layer.size // kept.numel()
        return _untiled(kept[:, None, :, None].expand(-1, self.rows, -1, columns), layer)


@dataclass(frozen=True)
class NOfM:
    """`n` weights kept in each run of `m` along the inputs."""

    n: int
    m: int

    @property
    def sparsity(self) -> Fraction:
        return 1 - Fraction(self.n, self.m)

    def best(self, layer: Ranking) -> Tensor:
        """The mask of the best `n` active weights in each run."""
        runs = _tiles(_active_scores(layer, -torch.inf)[0], layer, 1, self.m)
        order = runs.argsort(dim=-1, descending=True, stable=True)
        return _untiled(torch.zeros_like(runs, dtype=torch.bool).scatter_(-1, order[..., : self.n], True), layer)


Pattern = Unstructured | Blocks | NOfM


def parse_pattern(text: str) -> Pattern:
    if text == "unstructured":
        return Unstructured()
    if text == "channel":
        return Blocks(1, None)
    if match := re.fullmatch(r"([1-9]\d*)([x:])([1-9]\d*)", str(text)):
        first, second = int(match[1]), int(match[3])
        if match[2] == "x":
            return Blocks(first, second)
        if first < second:
            return NOfM(first, second)
    raise InterventionError(
        f'`pattern` must be "unstructured", "channel", a block such as "4x4", or N:M with N below M, '
        f'such as "2:4"; not {text!r}.'
    )


def require_fit(pattern: Pattern, layer: Ranking) -> None:
    """Refuse a layer that the pattern's tiles do not cover exactly."""
    if isinstance(pattern, Unstructured):
        return
    rows, columns = (1, pattern.m) if isinstance(pattern, NOfM) else (pattern.rows, pattern.columns or 1)
    if layer.scores.ndim < 2:
        raise InterventionError(f"{layer.name} is not a matrix, so only unstructured pruning applies to it.")
    shape = _inputs_last(layer.scores, layer).shape
    if shape[0] % rows or shape[-1] % columns:
        raise InterventionError(
            f"{layer.name} has {shape[0]} outputs and {shape[-1]} inputs, which do not divide into the "
            f'pattern\'s groups of {rows} by {columns}. Leave it out with exclude="{layer.name}".'
        )


def _active_scores(layer: Ranking, elsewhere: float) -> tuple[Tensor, Tensor]:
    scores = layer.scores.detach().abs() if layer.absolute else layer.scores.detach()
    active = torch.ones_like(scores, dtype=torch.bool) if layer.eligible is None else layer.eligible
    return scores.where(active, elsewhere), active


def _inputs_last(tensor: Tensor, layer: Ranking) -> Tensor:
    return (tensor.transpose(0, 1) if layer.transposed else tensor).movedim(1, -1)


def _tiles(tensor: Tensor, layer: Ranking, rows: int, columns: int | None) -> Tensor:
    matrix = _inputs_last(tensor, layer).contiguous().flatten(1)
    return matrix.reshape(len(matrix) // rows, rows, -1, columns or matrix.shape[1])


def _untiled(tiles: Tensor, layer: Ranking) -> Tensor:
    mask = torch.empty_like(layer.scores, dtype=torch.bool)
    view = _inputs_last(mask, layer)
    view.copy_(tiles.reshape(view.shape))
    return mask if layer.eligible is None else mask.logical_and_(layer.eligible)
