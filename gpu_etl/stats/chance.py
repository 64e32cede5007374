"""Telling a real shortfall in a count from one that chance would explain."""

import math

SHORTFALL = 4  # times fewer than expected
EVIDENCE = 10  # chance gives so low a count less than once in e^10, or 22,000, tries


def is_far_below(observed: float, expected: float) -> bool:
    """Tell whether a count is a small part of its expected value, by more than chance (Chernoff's Poisson bound).

    >>> is_far_below(0, 3), is_far_below(0, 30), is_far_below(600, 1000)
    (False, True, False)
    """
    if observed * SHORTFALL >= expected:
        return False
    surprise = expected - observed
    if observed:
        surprise += observed * math.log(observed / expected)
    return surprise >= EVIDENCE
