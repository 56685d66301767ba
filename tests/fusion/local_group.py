"""Fused `LocalTrial`s in this process, with no runner and no master."""

from dasktrain.errors import Paused, Pruned, TrialError
from dasktrain.fusion.entry import do_next, switched_for_a_group, turns_of
from dasktrain.spec.work import TrainerWork
from dasktrain.training.checks import check_desc
from tests.training.local_trial import Killed


def run_group(trials, joins_at=None):
    """`joins_at` has, for each trial, how many epochs the group trains before it comes.

    A trial gets `performance`, or else `error`.
    """
    cache, turns, chores = {}, {}, {}
    coming = dict(zip(trials, joins_at or [0] * len(trials), strict=True))

    def take_a_turn(trial):
        try:
            chores[trial] = next(turns[trial])
            return
        except StopIteration as end:
            trial.performance = end.value
        except (TrialError, Pruned, Paused, Killed) as error:
            trial.error = error
        del turns[trial]
        chores.pop(trial, None)

    with switched_for_a_group(TrainerWork(trials[0].desc).settings):
        epoch = 0
        while coming or turns:
            for trial in [trial for trial, at in coming.items() if at <= epoch]:
                check_desc(trial.desc, evaluate=False, objectives=trial.objectives)
                trial.cache, trial.error = cache, None
                turns[trial] = turns_of(trial, written=dict)
                del coming[trial]
            for trial in list(turns):
                take_a_turn(trial)
            while busy := [trial for trial in turns if chores[trial]]:
                for position in do_next([chores[trial] for trial in busy]):
                    take_a_turn(busy[position])
            epoch += 1
    return trials
