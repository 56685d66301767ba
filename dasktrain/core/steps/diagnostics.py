"""Noticing mistakes in the user's code that raise no error: ignored seeds and checkpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.plan import StepPlan


def unused_seeds(plan: StepPlan, trainings: Iterable[TrialState]) -> str | None:
    """A message if all repeats scored the same because the work ignores its seed.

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
