"""A user's function in several processes. Each has a `Trial`, and only rank 0's reports count."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any, NoReturn

from dasktrain import disk, stop_signal
from dasktrain.errors import EarlyEnd, Paused, Stopped, TrialError
from dasktrain.isolation.patches.patching import wrap
from dasktrain.project.code import resolve
from dasktrain.protocol.attempt_types import Outcome, Progress, Report
from dasktrain.protocol.runner_messages import Commit, RunnerSetup, RunTrial
from dasktrain.protocol.trial_files import OWN_FOLDER
from dasktrain.ranks import Group, Rank, run_ranks
from dasktrain.runner import forking, tracebacks
from dasktrain.runner.randomness import Digests, Seeder
from dasktrain.runner.running_trial import RunningTrial

_RANK_0_ENDED = "dasktrain/decision/end"
_STOP_ASKED, _STOP_SEEN = "dasktrain/stop/asked", "dasktrain/stop/seen"
_GENERATORS = "dasktrain/generators"
_RENDEZVOUS_SECONDS = 60
_POLL_SECONDS = 0.002


def call_in_ranks(reference: str, trial: RunningTrial) -> Outcome | None:
    job, setup = trial.job, trial.setup
    assert setup.workspace is not None
    group = Group(
        gang=job.gang,
        processes=trial.processes,
        cpus=setup.cpus,
        gpu_count=len(setup.devices),
        code=setup.code,
        exit_seconds=job.assignment.grace,
    )
    others = [setup.workspace / f"rank-{local}" for local in range(1, group.processes)]
    try:
        for folder in others:
            _copy_checkpoint(trial.folder, folder)
        main = functools.partial(_call, reference, job, setup, [trial.folder, *others])
        return run_ranks(group, main, trial.channel)
    finally:
        for folder in others:
            disk.remove(folder)


def _copy_checkpoint(folder: Path, target: Path) -> None:
    def copy(source: str, new: str) -> object:
        is_only_ever_replaced = Path(source).is_relative_to(folder / OWN_FOLDER)
        return (os.link if is_only_ever_replaced else shutil.copy2)(source, new)

    shutil.copytree(folder, target, symlinks=True, copy_function=copy)


def _call(
    reference: str, job: RunTrial, setup: RunnerSetup, folders: list[Path], rank: Rank
) -> Outcome | None:
    job = dataclasses.replace(job, folder=folders[rank.local])
    channel = _RankChannel(rank)
    trial = RunningTrial(job, setup, channel, {}, local_rank=rank.local)
    _allow_second_init()
    seeder = Seeder()
    try:
        seeder.seed(0)
        function = resolve(reference)
        trial.seed_generators(seeder)
        trial.resume_random_numbers(channel.from_rank_0)
        outcome = trial.call(function)
        if trial.early_end in (Paused, Stopped):  # although the function has returned
            raise trial.early_end
        return None if rank.number else outcome
    except Paused:
        # Wait for rank 0: the first exit starts the `grace` period, which its upload might outlast.
        while rank.number and not rank.store.check([_RANK_0_ENDED]):
            time.sleep(_POLL_SECONDS)
        raise
    except EarlyEnd:
        raise
    except BaseException as error:
        where = f"in process {rank.number} of {trial.world_size}"
        raise TrialError(f"{where}:\n{tracebacks.describe(error)}") from None
    finally:
        trial.end()
        if not rank.number:
            rank.store.set(_RANK_0_ENDED, "")


def _allow_second_init() -> None:
    """Make a second `init_process_group` do nothing, as code written for torchrun calls it too."""
    import torch.distributed

    def unless_joined(join: Any, *arguments: Any, **keywords: Any) -> None:
        if not torch.distributed.is_initialized():
            join(*arguments, **keywords)

    wrap(torch.distributed, "init_process_group", unless_joined)


class _RankChannel:
    """A rank's `Channel`. Rank 0 sends through the runner, and shares the pruner's decisions.

    The other ranks read those from the store and not from a collective, so
    a function may also report on rank 0 alone.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank, self._reports = rank, 0

    def report(self, report: Report, awaits_decision: bool) -> bool:
        self._reports += 1
        store, key = self._rank.store, f"dasktrain/decision/{self._reports}"
        if not self._rank.number:
            is_pruned: bool = self._rank.call("report", report, awaits_decision)
            if awaits_decision:
                store.set(key, "pruned" if is_pruned else "")
            return is_pruned
        return awaits_decision and bool(self._wait_for(key))

    def from_rank_0(self, own: Digests | None) -> Digests | None:
        """Rank 0's RNG digests, or `None` on all ranks if rank 0 does not send them in time."""
        if self._rank.number:
            self._wait_for(_GENERATORS, _RENDEZVOUS_SECONDS)
        offer = json.dumps(None if self._rank.number else own)
        first: Digests | None = json.loads(self._rank.store.compare_set(_GENERATORS, "", offer))
        if own and not first and not self._rank.number:
            forking.log(
                "its ranks did not reach their loop together, so their RNG states are not restored"
            )
        return first

    def _wait_for(self, key: str, seconds: float = math.inf) -> bytes:
        """The store's value for `key`, or empty if rank 0 ends or the time runs out first."""
        store, deadline = self._rank.store, time.monotonic() + seconds
        while time.monotonic() < deadline and not any(
            store.check([each]) for each in (key, _RANK_0_ENDED)
        ):
            time.sleep(_POLL_SECONDS)
        return store.get(key) if store.check([key]) else b""

    def ask_at_rung(self) -> NoReturn:
        raise AssertionError("ranks pause at each rung")

    def commit(self, commit: Commit) -> None:
        self._rank.call("commit", commit)

    def progress(self, progress: Progress) -> None:
        self._rank.call("progress", progress)

    def listen(self, *, saves: bool = True) -> None:
        self._rank.listen(saves=saves)

    def is_asked_to_stop(self) -> bool:
        """Whether any rank got SIGTERM. Rank 0 sees it first, so no rank leaves before it saves."""
        store = self._rank.store
        if stop_signal.has_come():
            store.set(_STOP_ASKED, "")
        if not self._rank.number and store.check([_STOP_ASKED]):
            store.set(_STOP_SEEN, "")
        return bool(store.check([_STOP_SEEN]))
