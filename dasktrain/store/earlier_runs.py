"""Reading the results of a run that a search names in `learn_from`."""

from __future__ import annotations

import os
from pathlib import Path

from dasktrain.core.search.earlier import results_of, within
from dasktrain.core.state import events
from dasktrain.core.state.run_state import RunState
from dasktrain.errors import InputError
from dasktrain.spec.pipeline import SET_ASIDE
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.settings import suggest
from dasktrain.store.layout import RunFolder
from dasktrain.store.reading import RunReader


def read_earlier_run(name: str, plan: StepPlan, project: Path) -> events.EarlierRunCopied:
    """The results of `RUN` or `RUN:STEP`. Raises `InputError` if they cannot guide the search."""
    try:
        path, step = project / os.path.expanduser(name), None
        if ":" in path.name and not path.exists():
            folder, _, step = path.name.rpartition(":")
            path = path.with_name(folder or ".")
        run = RunReader(RunFolder.find(path)).read()
        theirs = _search_of(run, step, plan.name)
        trials = run.steps[theirs.name].trials.values()
        # Only the order of the results is used, so another objective serves too.
        own = next(iter(plan.objectives))
        has_own = any(own in trial.performance for trial in trials)
        results = results_of(trials, plan, (plan if has_own else theirs).objectives)
        if not results:
            raise InputError(f'its step "{theirs.name}" has no results yet')
        if theirs.domains.keys().isdisjoint(plan.domains):
            raise InputError(
                f"it searched {', '.join(theirs.domains)}, and none of this step's keys"
            )
        if not within(plan.space, results):
            raise InputError("none of its trials lies in this step's space; widen that")
    except (InputError, OSError) as error:
        hint = f". Did you mean {SET_ASIDE}?" if "aside" in name.lower() else ""
        raise InputError(f'step "{plan.name}" cannot learn_from {name}: {error}{hint}') from None
    return events.EarlierRunCopied(name=name, results=results)


def _search_of(run: RunState, named: str | None, own_name: str) -> StepPlan:
    searches = {name: p for name, p in run.inputs.plans.items() if p.step.type == "search"}
    if not searches:
        raise InputError("it has no search")
    if named is None and len(searches) == 1:
        return next(iter(searches.values()))
    if (name := named or own_name) not in searches:
        raise InputError(f'it has no search "{name}"; write RUN:STEP; {suggest(name, searches)}')
    return searches[name]
