"""What the end of an attempt means: a result, a pause, a restart, more memory or another node.

The master passes an attempt's end to `settle_unfinished`, then stores the attempt's files and
calls `settle_failure`. If neither has dealt with the end, `finish` records it as the result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from dasktrain.core.cause import cause
from dasktrain.core.schedule import faults
from dasktrain.core.schedule.pool import AppendToLog, Notice, SlotPool
from dasktrain.core.slots import Lease
from dasktrain.core.state import events
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps import endings
from dasktrain.protocol.attempt_types import Death, Outcome
from dasktrain.protocol.gpu_errors import OUT_OF_MEMORY
from dasktrain.protocol.node_messages import per_gpu

_NO_MODULE = re.compile(r"^ModuleNotFoundError: No module named '(\w+)'$")


def note_report(pool: SlotPool, lease: Lease) -> None:
    """Note that a trial has reported, which shows that its node can run the step's code."""
    pool.steps[lease.gang.step].blame.has_worked.add(lease.gang.slots[0].node)


def note_progress(pool: SlotPool, lease: Lease) -> None:
    """Note that a checkpoint or an end has arrived, which shows that the lease's slots work."""
    for slot in lease.gang.slots:
        pool.steps[lease.gang.step].breakdowns.pop(slot.node, None)


def note_checkpoint(
    pool: SlotPool, lease: Lease, trial: TrialState, checkpoint: Checkpoint, now: float
) -> None:
    """Record a checkpoint. One that would not resume exactly ends the step's pausing."""
    name, decisions = lease.gang.step, pool.steps[lease.gang.step].decisions
    note_progress(pool, lease)
    flaw, earlier = checkpoint.position.flaw, trial.checkpoint
    if flaw and not (earlier and earlier.position.flaw):
        pool.instruct(AppendToLog(name, trial, f"dasktrain: it cannot resume, as {flaw}"))
        decisions.end_pausing(flaw, now)
    decisions.checkpoint(trial, checkpoint)


def settle_group_failure(pool: SlotPool, lease: Lease, end: Outcome | Death, now: float) -> None:
    """Retry a group of trials that has failed together. Halving it finds the trial at fault."""
    if _retry_with_more_memory(pool, lease, end, now):
        return
    why = end.how if isinstance(end, Death) else cause(end.error)
    trials, decisions = lease.running, pool.steps[lease.gang.step].decisions
    limit = None if pool.is_winding_down else math.ceil(len(trials) / 2)
    pool.release(lease.gang)
    for trial in (trial for trial in trials if trial.status == "running"):
        decisions.lose(trial, "blameless", f"its group failed: {why}", now, group_limit=limit)
    if limit:
        text = f"a group of {len(trials)} trials failed, and is retried in halves: {why}"
        pool.instruct(Notice(f"{lease.gang.step}: {text}"))


def settle_unfinished(
    pool: SlotPool, lease: Lease, trial: TrialState, outcome: Outcome, now: float
) -> bool:
    """Pause or restart the trial, or retry it with more GPU memory. False if none of these applies.

    If one does, the attempt's last files are not needed.
    """
    if _retry_with_more_memory(pool, lease, outcome, now):
        return True
    name, decisions = lease.gang.step, pool.steps[lease.gang.step].decisions
    if outcome.reason == "paused":
        note_progress(pool, lease)
        _note_success(pool, lease, trial)
        pool.leave(lease, trial)
        decisions.pause(trial, now)
        return True
    if outcome.restart:
        why, ends_pausing = outcome.restart, outcome.ends_pausing
    elif endings.may_have_failed_by_resuming(decisions.plan, trial, outcome, now):
        pool.instruct(AppendToLog(name, trial, str(outcome.error)))
        source = "pause" if trial.is_at_last_pause else "checkpoint"
        why = f"it failed as it resumed from its {source}: {cause(outcome.error)}"
        ends_pausing = trial.work.is_subprocess
    else:
        return False
    pool.instruct(AppendToLog(name, trial, f"dasktrain: {why}"))
    pool.steps[name].has_resumed_wrongly |= ends_pausing
    if ends_pausing and decisions.plan.rungs.pause:
        decisions.end_pausing(why, now)
    restart(pool, lease, trial, why, now)
    return True


def settle_failure(
    pool: SlotPool,
    lease: Lease,
    trial: TrialState,
    end: Outcome | Death,
    now: float,
    may_be_elsewhere: Callable[[str], bool],
) -> bool:
    """Deal with a dead process, or an error that may be the node's fault. False for any other end.

    `may_be_elsewhere` says whether another node may have the module that this one lacks.
    """
    note_progress(pool, lease)
    if isinstance(end, Death):
        is_last_try = trial.deaths >= pool.steps[lease.gang.step].decisions.plan.step.retries
        if not (is_last_try and _retry_elsewhere(pool, lease, trial, end.how, now)):
            pool.take_back(lease, "process", end.how, now)
        return True
    in_traceback = _NO_MODULE.search(cause(end.error))
    module = end.missing_module or (in_traceback[1] if in_traceback else None)
    if module and may_be_elsewhere(module):
        faults.node_unfit(pool, lease.gang.slots[0], f'it lacks the module "{module}"', now)
        return True
    return _retry_elsewhere(pool, lease, trial, end.error, now)


def finish(pool: SlotPool, lease: Lease, trial: TrialState, ending: events.TrialEnded) -> None:
    if ending.status != "error":
        _note_success(pool, lease, trial)
    pool.leave(lease, trial)
    pool.steps[lease.gang.step].decisions.end(trial, ending)


def restart(pool: SlotPool, lease: Lease, trial: TrialState, why: str, now: float) -> None:
    """End the attempt without using up a retry, and run the trial again from epoch 0."""
    decisions = pool.steps[lease.gang.step].decisions
    pool.leave(lease, trial)
    decisions.lose(trial, "blameless", why, now)
    if trial.status == "unstarted":
        decisions.restart(trial, why)


def _retry_with_more_memory(pool: SlotPool, lease: Lease, end: Outcome | Death, now: float) -> bool:
    """Give the lease's trials more of their GPU, if they shared it and ran out of memory."""
    gang, error = lease.gang, end.error if isinstance(end, Outcome) else None
    if not (error and per_gpu(gang.request.gpus) > 1 and OUT_OF_MEMORY.search(error)):
        return False
    pool.close(gang)
    for trial in lease.running:
        pool.steps[gang.step].decisions.enlarge(trial, gang.request.gpus, now)
    return True


def _retry_elsewhere(
    pool: SlotPool, lease: Lease, trial: TrialState, error: str | None, now: float
) -> bool:
    """Retry a failed trial on another node if this node may be at fault. True if it is retried."""
    step, node = pool.steps[lease.gang.step], lease.gang.slots[0].node
    if not error or trial.pruned_by or len(lease.gang.slots) > 1:
        return False
    if endings.has_timed_out(step.decisions.plan, trial, now):
        return False
    can_move = pool.has_trusted_node(step, besides=node)
    if moves := step.blame.note_error(node, trial, cause(error), can_move=can_move):
        why = f"it failed on {node.offer.host}, and is tried on another node: {cause(error)}"
        pool.leave(lease, trial)
        step.decisions.lose(trial, "blameless", why, now)
        pool.instruct(AppendToLog(lease.gang.step, trial, error))
    pool.suspend_suspects(step)
    return moves


def _note_success(pool: SlotPool, lease: Lease, trial: TrialState) -> None:
    name, node = lease.gang.step, lease.gang.slots[0].node
    for faulty, error in pool.steps[name].blame.note_success(node, trial).items():
        pool.rule_out(faulty, name, f"trials fail there and run elsewhere: {error}")
