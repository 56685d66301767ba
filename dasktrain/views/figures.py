"""Numbers as text for people. The report's `figures.js` rounds by the same rule."""

from __future__ import annotations

import math

_MOST_DIGITS = 7
"""Further digits are the noise of a float32."""


def figure(value: float, digits: int = 4) -> str:
    """`value` rounded, with more digits where it would pass for a round number, like 0.99997."""
    for shown in range(digits, _MOST_DIGITS + 1):
        rounded = float(f"{value:.{shown}g}")
        if rounded == value or rounded != float(f"{value:.1g}"):
            return f"{value:.{shown}g}"
    return f"{value:.{digits}g}"


def with_deviation(mean: float, deviation: float | None, digits: int = 4) -> str:
    has_one = deviation is not None and math.isfinite(deviation)
    return figure(mean, digits) + (f" ± {deviation:.2g}" if has_one else "")
