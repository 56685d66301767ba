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
"""Scales one-hot features, so that two choices are as far apart as two random values of a range."""


class UnitCube:
    """A search space as rows: a fraction from 0 to 1 per key, or NaN where `when` excludes it."""

    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self._domains = domains

    def row_of(self, point: Mapping[str, Any]) -> list[float]:
        domains = self._domains.items()
        return [fraction_of(d, point[key]) if key in point else math.nan for key, d in domains]

    def point_at(self, row: Array) -> Point:
        fractions = zip(self._domains.items(), row.tolist(), strict=True)
        return {key: value_at(d, at) for (key, d), at in fractions if not math.isnan(at)}

    def snapped(self, fractions: Array) -> Array:
        """Rows of valid points, from rows of any fractions: discrete keys and `when` are
        applied."""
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
        """The model's inputs: one feature for each range, and a one-hot encoding of each choice."""
        features = []
        for column, domain in zip(rows.T[:, :, None], self._domains.values(), strict=True):
            if domain.choice is None:
                features.append(np.where(np.isnan(column), 0.5, column))
            else:
                count = len(domain.choice)
                features.append(_CHOICE_FEATURE * (np.floor(column * count) == np.arange(count)))
        return np.hstack(features)
