"""Finds how much of an intervention uses up a budget."""

import math
from collections.abc import Callable
from functools import cache

from scipy.optimize import brentq

TOLERANCE = 1e-4
MAX_GROWTHS = 8


def amount_for(budget: float, spent: Callable[[float], float], start: float, most: float = math.inf) -> float | None:
    """An amount, up to `most`, at which `spent` equals `budget`. None if the search from `start` never spends as much.

    `spent` is continuous, and 0 at 0. It is nearly proportional to small amounts, but need not keep rising.
    """

    @cache
    def excess(amount: float) -> float:
        relative = (spent(amount) if amount else 0) / budget - 1
        return 0.0 if abs(relative) <= TOLERANCE else relative

    low, high = 0.0, min(start, most)
    for growth in range(MAX_GROWTHS):
        if excess(high) >= 0:
            return brentq(excess, low, high, xtol=1e-12 * high)
        if high == most or excess(high) == -1:
            break
        low, high = high, min(high * min(1.5**growth / (1 + excess(high)), 8), most)
    return None
