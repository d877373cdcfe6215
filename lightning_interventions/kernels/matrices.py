"""The two matrix products inside every dense convolution.

They work on a *panel*: `GROUP` rows, which are tiles or pixels, stored as one block for each `LANES` channels. So
nearly every offset is a constant, whatever the number of channels.
"""

from .launch import has_wide_registers
from .vectors import LANES, Floats, Int, Sum, Vector, loop

GROUP = 16
BLOCK = GROUP * LANES


def multiply(panel: Floats, inputs: Int, matrix: Floats, outputs: Int, result: Floats) -> None:
    """The panel `result = panel @ matrix`. The matrix is one (inputs, LANES) block for each `LANES` outputs."""
    for column in loop(0, outputs, LANES):
        for row in loop(0, GROUP, height := _rows_in_registers()):
            sums = [Sum(Vector.zeros()) for _ in range(height)]
            for block in loop(0, inputs, LANES):
                left, right = panel + (block * GROUP + row * LANES), matrix + (column * inputs + block * LANES)
                _add_products(sums, LANES, left, LANES, 1, right)
            for r, total in enumerate(sums):
                result[column * GROUP + (row + r) * LANES] = total.value


def add_outer_products(left: Floats, rows: Int, right: Floats, columns: Int, total: Floats) -> None:
    """`total += left.T @ right` for two panels. `total` is one (rows, LANES) block for each `LANES` columns."""
    for column in loop(0, columns, LANES):
        for row in loop(0, rows, height := _rows_in_registers()):
            sums, first = [Sum(Vector.zeros()) for _ in range(height)], left + (row // LANES * BLOCK + row % LANES)
            _add_products(sums, GROUP, first, 1, LANES, right + column * GROUP)
            target = total + (column * rows + row * LANES)
            for r, each in enumerate(sums):
                target[r * LANES] += each.value


def _add_products(sums: list[Sum], length: int, left: Floats, row_step: int, step: int, right: Floats) -> None:
    for k in loop(0, length):
        vector, column = right[k * LANES], left + k * step
        for r, total in enumerate(sums):
            total.add(column.splat(r * row_step) * vector)


def _rows_in_registers() -> int:
    return 16 if has_wide_registers() else 4
