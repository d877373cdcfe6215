"""One layer's three products. Activations are units by examples, so that a weight scales a contiguous row."""

import warnings
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from lightning_interventions._compat.onednn import product

SPARSE_BELOW = 0.3
"""The density at which the two kinds of layer take about the same time."""
_SMALL_PRODUCT = 2**21


class Layer(Protocol):
    """`values` holds the weights at `stored`, in row-major order."""

    stored: Tensor

    def forward(self, values: Tensor, inputs: Tensor) -> Tensor: ...

    def backward(self, values: Tensor, errors: Tensor) -> Tensor: ...

    def gradient(self, errors: Tensor, inputs: Tensor, out: Tensor) -> None: ...


def layer_for(mask: Tensor) -> Layer:
    return SparseLayer(mask) if 0 < mask.sum() < SPARSE_BELOW * mask.numel() else DenseLayer(mask)


class SparseLayer:
    """A row of the product is a weighted sum of rows, which is what `embedding_bag` computes, and faster than CSR."""

    def __init__(self, mask: Tensor) -> None:
        self.stored = mask
        rows, self._columns = mask.nonzero().T.contiguous()
        self._row_starts, self._column_starts = (functional.pad(mask.sum(axis).cumsum(0), (1, 0)) for axis in (1, 0))
        self._by_column = self._columns.argsort(stable=True)
        self._rows_by_column = rows[self._by_column]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            self._pattern = mask.float().to_sparse_csr()

    def forward(self, values: Tensor, inputs: Tensor) -> Tensor:
        return _weighted_sums(inputs, self._columns, self._row_starts, values)

    def backward(self, values: Tensor, errors: Tensor) -> Tensor:
        values = values.index_select(0, self._by_column)
        return _weighted_sums(errors, self._rows_by_column, self._column_starts, values)

    def gradient(self, errors: Tensor, inputs: Tensor, out: Tensor) -> None:
        out.copy_(torch.sparse.sampled_addmm(self._pattern, errors, inputs.T, beta=0, out=self._pattern).values())


class DenseLayer:
    def __init__(self, mask: Tensor) -> None:
        self.stored, self._active = torch.ones_like(mask), mask.float()

    def forward(self, values: Tensor, inputs: Tensor) -> Tensor:
        return _product(values.view_as(self._active), inputs)

    def backward(self, values: Tensor, errors: Tensor) -> Tensor:
        return _product(errors.T, values.view_as(self._active)).T.contiguous()

    def gradient(self, errors: Tensor, inputs: Tensor, out: Tensor) -> None:
        torch.mul(_product(errors, inputs.T), self._active, out=out.view_as(self._active))


def _weighted_sums(table: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, indices, starts, False, 0, False, weights, True)[0]


def _product(left: Tensor, right: Tensor) -> Tensor:
    return left @ right if left.numel() * right.shape[1] < _SMALL_PRODUCT else product(left, right)
