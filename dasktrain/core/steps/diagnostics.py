"""Diagnosing a step: why it has failed, its summary, and mistakes that raise no error."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from dasktrain.core.state import events
from dasktrain.core.state.run_state import entry_of
from dasktrain.core.state.step_state import StepState
from dasktrain.core.state.trial_state import TrialState, WeightsFate
from dasktrain.spec.planning.plan import StepPlan

FIRST_FAILURES = 5
"""A step is given up if this many of its first trials have all failed."""


def early_failure(step: StepState) -> str | None:
    """An error message if the step's first `FIRST_FAILURES` trials have all failed, else `None`."""
    first = list(itertools.islice(step.trials.values(), FIRST_FAILURES))
    if len(first) == FIRST_FAILURES and all(trial.status == "error" for trial in first):
        return _because_of(first[0], f"its first {FIRST_FAILURES} trials all failed")
    return None


def step_failure(
    trials: list[TrialState], kept: list[TrialState], allow_failures: bool
) -> str | None:
    """The error message of a step whose trials have all ended, or `None` if the step succeeded."""
    failed = [trial for trial in trials if trial.status == "error"]
    if not kept:
        counts = sorted(Counter(trial.status for trial in trials).items())
        tally = ", ".join(f"{count} {status}" for status, count in counts) or "no trials"
        cause = failed[0] if failed else next((t for t in trials if t.message), None)
        return _because_of(cause, f"it has nothing to keep ({tally})")
    if failed and not allow_failures:
        return _because_of(failed[0], f"{len(failed)} of {len(trials)} trials failed")
    stuck = next((t for t in kept if t.weights_fate is WeightsFate.UNRECOVERED), None)
    return _because_of(stuck, "a kept trial could not be trained again") if stuck else None


def summary(
    plan: StepPlan, trials: list[TrialState], kept: list[TrialState], first_note: str | None
) -> str | None:
    """The message of a finished step: `first_note`, and why trials are missing from `kept`."""
    count, keep = len(trials), plan.step.keep
    failed = sum(trial.status == "error" for trial in trials)
    pruned = sum(trial.status == "pruned" for trial in trials)
    not_finite = sum(t.status == "finished" and not entry_of(plan, t) for t in trials)
    stopped = sum(trial.was_stopped_by_request for trial in trials)
    is_short = pruned and isinstance(keep, int) and len(kept) < keep
    notes = (
        first_note,
        is_short and f"it keeps {len(kept)}, not {keep}, as the pruner stopped {pruned}",
        failed and f"{failed} of {count} trials failed",
        stopped and f"{stopped} of {count} trials were stopped by `dasktrain stop`",
        not_finite and f"{not_finite} of {count} cannot be kept, as an objective is not finite",
    )
    return "; ".join(note for note in notes if note) or None


def _because_of(trial: TrialState | None, what: str) -> str:
    return f"{what}. Trial {trial.number}: {trial.message}" if trial else what


def unused_seeds(plan: StepPlan, trainings: Iterable[TrialState]) -> str | None:
    """A message if all repeats scored the same because the user's code ignores the trial's seed.

    Such code sets a seed of its own. Code that sets no seed differs from run to run, and passes.
    """
    if plan.step.repeats == 1 or plan.evaluates or not plan.objectives:
        return None
    scores, problem = defaultdict(list), "the command does not get their seeds; give it {seed}"
    for each in (each for each in trainings if each.status == "finished"):
        if each.seeds_itself:
            problem = "the function replaces their seeds with its own; seed it with trial.seed"
        elif each.work.gets_its_seed:
            return None
        setting = (str(each.plan.parent), each.plan.unit, each.plan.desc.get("fold"))
        # Accuracies may be equal by chance and timings always differ, so compare the losses too.
        names = [*plan.objectives, *(name for name in each.performance if "loss" in name.lower())]
        scores[setting].append((*map(each.performance.get, names), *each.curve.values()))
    repeated = [each for each in scores.values() if len(each) > 1]
    if not repeated or any(len(set(each)) > 1 for each in repeated):
        return None
    return f"the repeats all scored exactly the same, and {problem}, or remove repeats"


def unused_checkpoint(event: events.TrialEvent, trial: TrialState) -> str | None:
    """A warning if this event shows that a paused trial saves or loads no checkpoint."""
    if isinstance(event, events.Reported) and event.value is None and _has_begun_again(trial):
        way = "call trial.restore() in a function, and give a command its resume"
        return f"a paused trial began again, not from its checkpoint; {way}"
    if isinstance(event, events.TrialPaused) and _has_paused_unsaved(trial):
        problem = "a trial paused at a rung without a checkpoint, so it repeats epochs if promoted"
        way = trial.work.how_to_checkpoint
        return f"{problem}. To save that work, {way}" if way else problem
    return None


def _has_paused_unsaved(trial: TrialState) -> bool:
    has_run = not trial.parts and trial.attempts and trial.attempts[-1].paused
    return bool(has_run) and not trial.is_saved_at_its_rung


def _has_begun_again(trial: TrialState) -> bool:
    """Whether a trial that paused with a checkpoint has just reported its first epoch again."""
    saved = trial.checkpoint
    is_saved = trial.is_at_last_pause and saved and saved.position.epoch > trial.epoch
    return bool(is_saved) and trial.epoch == next(iter(trial.curve), None)
