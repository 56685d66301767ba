"""Fused `LocalTrial`s in this process, with no runner and no master."""

from dasktrain.errors import Paused, Pruned, TrialError
from dasktrain.fusion.group import do_next, switched_for_a_group, training_of
from dasktrain.spec.work import TrainerWork
from dasktrain.training.checks import check_desc
from tests.training.local_trial import Killed


def run_group(trials, joins_at=None):
    """`joins_at` has, for each trial, how many epochs the group trains before it comes.

    A trial gets `performance`, or else `error`.
    """
    cache, loops, requests = {}, {}, {}
    coming = dict(zip(trials, joins_at or [0] * len(trials), strict=True))

    def advance(trial):
        try:
            requests[trial] = next(loops[trial])
            return
        except StopIteration as end:
            trial.performance = end.value
        except (TrialError, Pruned, Paused, Killed) as error:
            trial.error = error
        del loops[trial]
        requests.pop(trial, None)

    with switched_for_a_group(TrainerWork(trials[0].desc).settings):
        epoch = 0
        while coming or loops:
            for trial in [trial for trial, at in coming.items() if at <= epoch]:
                check_desc(trial.desc, evaluate=False, objectives=trial.objectives)
                trial.cache, trial.error = cache, None
                loops[trial] = training_of(trial, written=dict)
                del coming[trial]
            for trial in list(loops):
                advance(trial)
            while busy := [trial for trial in loops if requests[trial]]:
                for position in do_next([requests[trial] for trial in busy]):
                    advance(busy[position])
            epoch += 1
    return trials
