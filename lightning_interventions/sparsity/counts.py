"""Exact counts from the decimals that users type."""

import math
from fractions import Fraction

Share = float | Fraction


def exact(value: Share) -> Fraction:
    """`value` as it was typed: 0.29 is 29/100, not the binary float just below."""
    return Fraction(str(value))


def count_of(share: Share, total: int) -> int:
    """`floor(share * total)`.

    >>> count_of(0.29, 100), int(0.29 * 100)
    (29, 28)
    """
    return math.floor(exact(share) * total)
