"""Two standard test functions for optimisers, with their usual domains and known minima."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

_WEIGHTS = (1.0, 1.2, 3.0, 3.2)
_SCALES = (
    (10, 3, 17, 3.5, 1.7, 8),
    (0.05, 10, 17, 0.1, 8, 14),
    (3, 3.5, 1.7, 10, 17, 8),
    (17, 8, 0.05, 10, 0.1, 14),
)
_CENTRES = (
    (0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886),
    (0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991),
    (0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650),
    (0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381),
)


def branin(x: float, y: float) -> float:
    valley = y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10


def hartmann(*point: float) -> float:
    total = 0.0
    for weight, scales, centre in zip(_WEIGHTS, _SCALES, _CENTRES, strict=True):
        distance = sum(a * (x - c) ** 2 for a, x, c in zip(scales, point, centre, strict=True))
        total -= weight * math.exp(-distance)
    return total


class Landscape(NamedTuple):
    height: Callable[..., float]
    bounds: dict[str, tuple[float, float]]
    minimum: float

    def regret(self, point: Mapping[str, float]) -> float:
        return self.height(*(point[name] for name in self.bounds)) - self.minimum


LANDSCAPES = {
    "Branin": Landscape(branin, {"x0": (-5.0, 10.0), "x1": (0.0, 15.0)}, 0.397887),
    "Hartmann-6": Landscape(hartmann, {f"x{n}": (0.0, 1.0) for n in range(6)}, -3.32237),
}
