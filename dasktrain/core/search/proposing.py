"""The hyperparameters of a search's next trial: a point to try first, or the sampler's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

from dasktrain.core.search.earlier import Result, best_points, earlier_results
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.errors import RunFailed
from dasktrain.search.algorithms import Resolve, make_sampler
from dasktrain.search.samplers import draw
from dasktrain.search.view import Sampler, Search
from dasktrain.spec.plain import same, value_key
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.space import Point

_SAMPLER_TRIES = 20
"""After this many forbidden or repeated proposals of a built-in sampler, points are random."""
_MAX_TRIES = 2000


class Proposer:
    def __init__(self, run: RunState, step: str, resolve: Resolve) -> None:
        self._run, self._step, self._resolve = run, run.steps[step], resolve
        self._taken: set[str] = set()

    @property
    def _plan(self) -> StepPlan:
        return self._run.inputs.plans[self._step.name]

    @cached_property
    def _sampler(self) -> Sampler:
        return make_sampler(self._plan.sampler, self._plan.space, self._taken, self._resolve)

    @cached_property
    def _earlier(self) -> list[list[Result]]:
        return list(filter(None, earlier_results(self._step, self._plan).values()))

    @cached_property
    def _to_try_first(self) -> list[Point]:
        return [*self._plan.step.try_first, *best_points(self._earlier)]

    def note_planned(self, trial: TrialState) -> None:
        self._taken.add(trial.point)

    def point(self, view: Callable[[object], Search]) -> Point | None:
        """The next point, or `None` if there is no other. `view` takes a salt for its seed."""
        space = self._plan.space
        fixed = space.with_conditions(untried) if (untried := self._untried()) else None
        # Built-in samplers repeat no point while others are untried. A user's may do so on purpose.
        size = self._plan.size
        fresh_only = self._plan.sampler.is_builtin and (size is None or len(self._taken) < size)
        fallback = None
        for attempt in range(_MAX_TRIES):
            # An earlier search may have had the same seed, and so the same random points.
            salt = (attempt, *map(len, self._earlier)) if self._earlier else attempt
            search = replace(view(salt), _earlier=self._earlier)
            if fixed is not None or (attempt >= _SAMPLER_TRIES and self._plan.sampler.is_builtin):
                point = draw(space.domains, search.seed, fixed or {})
            elif (proposed := self._sampler.propose(search)) is None:
                return None
            else:
                point = self._checked(proposed)
            if not space.forbids(point):
                if not fresh_only or value_key(point) not in self._taken:
                    return point
                fallback = fallback or point
        if fallback is None:
            raise RunFailed(f"{_MAX_TRIES} proposals in a row were forbidden; loosen forbid")
        return fallback

    def _untried(self) -> Point | None:
        points, trials = self._to_try_first, self._step.trials.values()
        while points and any(_agrees(points[0], trial.plan.hps) for trial in trials):
            del points[0]
        return next(iter(points), None)

    def _checked(self, proposed: Mapping[str, object]) -> Point:
        """A sampler's proposal, validated and converted from NumPy's numbers to plain data."""
        point = {
            key: getattr(value, "tolist", lambda v=value: v)() for key, value in proposed.items()
        }
        if problem := self._plan.space.misfit(point):
            raise RunFailed(f"the sampler proposed {point}, but {problem}")
        domains = self._plan.space.domains
        return {
            key: next((c for c in domain.choice or () if same(c, point[key])), point[key])
            for key, domain in domains.items()
            if key in point
        }


def _agrees(partial: Point, point: Point) -> bool:
    return all(key in point and same(point[key], value) for key, value in partial.items())
