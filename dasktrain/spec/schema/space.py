"""A search space: the domain of each key, conditions, and forbidden combinations."""

from __future__ import annotations

import builtins
import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from dasktrain.spec.plain import same, value_key
from dasktrain.spec.schema.settings import KeyPath, Problems, Settings, refuse, suggest

Point = dict[str, Any]
Values = Annotated[list[Any], Field(min_length=1)]
DOMAIN_KINDS = ("uniform", "loguniform", "int", "logint", "choice")
_MAX_STEPS = 10**12


class Steps(Sequence[Any]):
    """Evenly spaced numbers, computed exactly so that three steps of 0.1 give 0.3."""

    def __init__(self, low: float, high: float, step: float) -> None:
        self._type = type(low)
        self._low, self._step = Fraction(str(low)), Fraction(str(step))
        self.size = math.floor((Fraction(str(high)) - self._low) / self._step) + 1

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return self._type(self._low + range(self.size)[index] * self._step)

    def __contains__(self, value: Any) -> bool:
        return math.isfinite(value) and bool(self[self.nearest(value)] == value)

    def nearest(self, value: float) -> int:
        """The index of the number that is closest to `value`."""
        return min(max(round((Fraction(value) - self._low) / self._step), 0), self.size - 1)


class Domain(Settings):
    """The values that one hyperparameter may take. Exactly one of `DOMAIN_KINDS` is set."""

    uniform: list[float] | None = None
    loguniform: list[float] | None = None
    int: list[builtins.int] | None = None
    logint: list[builtins.int] | None = None
    choice: Values | None = None
    step: Annotated[float, Field(gt=0)] | None = None
    when: dict[str, Values] = {}
    was: Any = None
    """The value that the key had in the trials from before it was searched, if `has_was`."""

    @model_validator(mode="after")
    def _one_valid_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in DOMAIN_KINDS) != 1:
            raise refuse(f"needs exactly one of: {', '.join(DOMAIN_KINDS)}")
        values = getattr(self, self.kind)
        if self.choice is not None:
            if len({value_key(value) for value in values}) < len(values):
                raise refuse("lists a value twice; remove one", "choice")
        elif len(values) != 2:
            raise refuse(f"must be [low, high], not {values}", self.kind)
        elif self.low > self.high:
            raise refuse(f"the range is reversed; write [{self.high}, {self.low}]", self.kind)
        elif self.low == self.high and self.is_continuous:
            raise refuse(f"the range is empty; widen it, or use choice: [{self.low}]", self.kind)
        elif self.is_log and self.low <= 0:
            raise refuse("a logarithmic range must start above 0", self.kind)
        if self.step is not None:
            self._check_step(self.step)
        if self.has_was and self.was not in self:
            raise refuse(f"{self.was!r} is outside this domain; widen the domain", "was")
        return self

    @property
    def has_was(self) -> bool:
        return "was" in self.model_fields_set

    def _check_step(self, step: float) -> None:
        if self.kind not in ("uniform", "int"):
            raise refuse(f"is for uniform and int, not for {self.kind}; remove it", "step")
        if self.kind == "int" and step % 1:
            raise refuse(f"must be whole for int, not {step}; use uniform", "step")
        size = Steps(self.low, self.high, step).size
        if size == 1:
            raise refuse(f"is wider than the range; lower it, or use choice: [{self.low}]", "step")
        if size > _MAX_STEPS:
            raise refuse(f"makes over {_MAX_STEPS:,} values; raise it, or remove it", "step")

    @cached_property
    def steps(self) -> Steps | None:
        return None if self.step is None else Steps(self.low, self.high, self.step)

    @cached_property
    def kind(self) -> str:
        return next(kind for kind in DOMAIN_KINDS if getattr(self, kind) is not None)

    @property
    def low(self) -> Any:
        return getattr(self, self.kind)[0]

    @property
    def high(self) -> Any:
        return getattr(self, self.kind)[-1]

    @property
    def is_log(self) -> bool:
        return self.kind.startswith("log")

    @property
    def is_continuous(self) -> bool:
        return self.kind.endswith("uniform") and self.step is None

    @property
    def is_whole(self) -> bool:
        return self.kind.endswith("int")

    @property
    def values(self) -> Sequence[Any]:
        """Every value of a domain that is not continuous."""
        return self.choice or self.steps or range(self.low, self.high + 1)

    def __contains__(self, value: Any) -> bool:
        if self.choice is not None:
            return any(same(value, choice) for choice in self.choice)
        numbers = (builtins.int,) if self.is_whole else (builtins.int, float)
        is_within = type(value) in numbers and bool(self.low <= value <= self.high)
        return is_within and (self.steps is None or value in self.steps)

    def applies(self, point: Mapping[str, Any]) -> bool:
        """Whether this hyperparameter is active, given its `when` and the values chosen so far."""
        return _matches(self.when, point)


def _matches(pattern: Mapping[str, Any], point: Mapping[str, Any]) -> bool:
    return all(
        key in point and any(same(point[key], value) for value in (*listed(values), values))
        for key, values in pattern.items()
    )


def listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


@dataclass(frozen=True)
class Space:
    """A search space, ordered so that each domain follows the keys that its `when` depends on."""

    domains: Mapping[str, Domain]
    forbid: Sequence[Point] = ()

    @classmethod
    def ordered(cls, domains: Mapping[str, Domain], forbid: Sequence[Point]) -> Space:
        placed: dict[str, Domain] = {}

        def place(key: str) -> None:
            for other in domains[key].when:
                if other not in placed:
                    place(other)
            placed[key] = domains[key]

        for key in domains:
            place(key)
        return cls(placed, forbid)

    @property
    def is_finite(self) -> bool:
        return not any(domain.is_continuous for domain in self.domains.values())

    def forbids(self, point: Mapping[str, Any]) -> bool:
        return any(_matches(pattern, point) for pattern in self.forbid)

    def misfit(self, point: Mapping[str, Any]) -> str | None:
        """The reason why the hyperparameters in `point` lie outside the space, or `None`."""
        for key in point.keys() - self.domains.keys():
            return f'"{key}" is not in the space'
        for key, domain in self.domains.items():
            if domain.applies(point) != (key in point):
                return f'"{key}" is ruled out by its when' if key in point else f'"{key}" is absent'
            if key in point and point[key] not in domain:
                return f'{point[key]!r} is outside the domain of "{key}"'
        return None

    def with_conditions(self, point: Mapping[str, Any]) -> Point:
        """Complete a partial `point` with values that satisfy the `when` of each key in it."""
        full = dict(point)
        for key in reversed(list(self.domains)):
            if key in full:
                for other, values in self.domains[key].when.items():
                    full.setdefault(other, values[0])
        return full

    def examples(self) -> Iterator[tuple[str | None, Point]]:
        """Points for validation to try, which cover every choice and both ends of every range.

        Each point comes with the key whose value it was made to try, or `None` for the base point.
        """
        trials: list[tuple[str | None, Point]] = [(None, {})]
        for key, domain in self.domains.items():
            ends = (domain.low, domain.steps[-1] if domain.steps else domain.high)
            trials += [(key, {key: value}) for value in domain.choice or ends]
        for made_for, partial in trials:
            wanted = self.with_conditions(partial)
            point: Point = {}
            for key, domain in self.domains.items():
                if domain.applies(point):
                    point[key] = wanted.get(key, domain.low)
            if not self.forbids(point):
                yield made_for, point


def space_problems(
    domains: Mapping[str, Domain], forbid: Sequence[Point], try_first: Sequence[Point]
) -> Problems:
    """The unknown keys, out-of-domain values and cycles in `when`, `forbid` and `try_first`."""
    patterns: list[tuple[KeyPath, Mapping[str, Any]]] = [
        *((("space", key, "when"), domain.when) for key, domain in domains.items()),
        *((("forbid", i), pattern) for i, pattern in enumerate(forbid)),
        *((("try_first", i), point) for i, point in enumerate(try_first)),
    ]
    for path, pattern in patterns:
        is_point = path[0] == "try_first"
        if not pattern and path[0] != "space":
            yield path, "is empty; give it a key of the space"
        for key, values in pattern.items():
            if key not in domains:
                yield (*path, key), f"is not in the space; {suggest(key, domains)}"
            elif domains[key].is_continuous and not is_point:
                yield (*path, key), "a continuous value never matches; give its domain a step"
            elif values not in domains[key]:
                for value in [values] if is_point else listed(values):
                    if value not in domains[key]:
                        way = "use one of its steps" if domains[key].step else "widen that"
                        yield (*path, key), f"{value!r} is outside this key's domain; {way}"
    try:
        graphlib.TopologicalSorter({key: list(d.when) for key, d in domains.items()}).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        yield ("space", cycle[0], "when"), f"forms a cycle ({' > '.join(cycle)}); remove one"
