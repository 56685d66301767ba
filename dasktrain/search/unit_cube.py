"""A search space as rows of numbers, for a sampler that has a model of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dasktrain.search.gaussian_process import Array
from dasktrain.search.samplers import fraction_of, value_at
from dasktrain.spec.schema.space import Domain, Point

_UNDER_ONE = math.nextafter(1, 0)
_CHOICE_FEATURE = 0.25
"""Two values of a choice start out as far apart as two random values of a range."""


class UnitCube:
    """A row has a fraction from 0 to 1 for each key, and NaN where `when` rules the key out."""

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self._domains = domains

    def row_of(self, point: Mapping[str, Any]) -> list[float]:
        domains = self._domains.items()
        return [fraction_of(d, point[key]) if key in point else math.nan for key, d in domains]

    def point_at(self, row: Array) -> Point:
        fractions = zip(self._domains.items(), row.tolist(), strict=True)
        return {key: value_at(d, at) for (key, d), at in fractions if not math.isnan(at)}

    def snapped(self, fractions: Array) -> Array:
        """The rows of the points at which these rows of fractions lie."""
        rows = np.clip(fractions, 0, _UNDER_ONE)
        points: list[Point] = [{} for _ in rows]  # without continuous keys, which no `when` names
        for column, (key, domain) in zip(rows.T, self._domains.items(), strict=True):
            if domain.when:
                column[[not domain.applies(point) for point in points]] = math.nan
            if not domain.is_continuous:
                for index in np.flatnonzero(~np.isnan(column)):
                    points[index][key] = value = value_at(domain, float(column[index]))
                    column[index] = fraction_of(domain, value)
        return rows

    def features(self, rows: Array) -> Array:
        """One feature for each range, and one for each value of a choice, which has no order."""
        features = []
        for column, domain in zip(rows.T[:, :, None], self._domains.values(), strict=True):
            if domain.choice is None:
                features.append(np.where(np.isnan(column), 0.5, column))
            else:
                count = len(domain.choice)
                features.append(_CHOICE_FEATURE * (np.floor(column * count) == np.arange(count)))
        return np.hstack(features)
