"""The relay, between a runner that replays given messages and a master that records its calls."""

import asyncio
import contextlib
import os
from unittest import mock

import pytest

from dasktrain.protocol.attempt_types import Assignment, Death, Outcome, Position, Report
from dasktrain.protocol.masking import Mask
from dasktrain.protocol.runner_messages import Commit, Ended, News, RunTrial, SyncPoint
from dasktrain.protocol.slot_messages import Decision, Lineup
from dasktrain.worker.gang_member import Stale
from dasktrain.worker.relay import Relay
from dasktrain.worker.runners import RunnerDied, RunnerLog
from dasktrain.worker.scratch import Scratch

DONE = Outcome(performance={"loss": 1.0})
REPORT = Report(1, {"loss": 1.0})
FIRST, SECOND, THIRD = (1, 0), (2, 0), (3, 0)


def assignment(key=FIRST, group_size=1):
    return Assignment(
        token="lease",
        number=key[0],
        desc={},
        objectives={},
        evaluates=False,
        start_from_parent=False,
        timeout=None,
        awaits_decision=False,
        smoke=False,
        key=key,
        group_size=group_size,
    )


class ReplayingRunner:
    """Prints the bytes among `script`, raises its exceptions, and sends the rest as messages."""

    def __init__(self, script, workspace, files):
        self._script, self._files, self.workspace = iter(script), files, workspace
        self._may_continue = asyncio.Event()
        self.log, self.usage = RunnerLog(Mask({}, {})), mock.Mock(check=mock.AsyncMock())
        self.kill, self.noted = mock.AsyncMock(), lambda kind: []
        self.answer_commit = lambda must_stop: self._may_continue.set()

    def send(self, message):
        self._may_continue.set()
        for job in [message] if isinstance(message, RunTrial) else message.joining:
            for name in self._files:
                job.folder.mkdir(exist_ok=True)
                (job.folder / name).write_text(name)

    async def receive(self):
        await self._may_continue.wait()
        while isinstance(message := next(self._script), bytes):
            os.write(self.log.writing_end, message)
        if isinstance(message, Exception):
            raise message
        if isinstance(message, Commit):
            self._may_continue.clear()
        return message


def relayed(folder, first, script, answers=(), files=()):
    """The calls that the master got, and the last update, which is left for the next claim."""
    link = mock.Mock(call=mock.AsyncMock(side_effect=answers))

    async def run(scratch):
        runner = ReplayingRunner(script, folder / "workspace", files)
        project = mock.Mock(watch=mock.AsyncMock())
        hooks = {"examine_gpus": mock.AsyncMock(), "must_yield": lambda: False}
        relay = Relay(first, runner, link, scratch, None, project, fresh_process=False, **hooks)
        try:
            return await relay.run()
        finally:
            runner.log.close()
            os.close(runner.log.writing_end)
            assert not list(scratch.root.iterdir())

    with contextlib.closing(Scratch(folder)) as scratch:
        last = asyncio.run(run(scratch))
    return [call.args[0] for call in link.call.call_args_list], last


@pytest.mark.parametrize("files", [(), ("model",)])
def test_a_short_lone_trial_costs_no_call_of_its_own(tmp_path, files):
    script = [b"hello\n", REPORT, Ended(DONE, spent=False)]
    calls, last = relayed(tmp_path, assignment(), script, files=files)
    assert calls == []
    assert (last.log, last.reports, last.end) == (b"hello\n", (REPORT,), DONE)
    assert tuple(last.manifest) == tuple(chunk.name for chunk in last.chunks) == files


def test_a_paused_trial_uploads_only_its_checkpoint(tmp_path):
    script = [REPORT, Commit(Position(1), ()), Ended(Outcome(reason="paused"), False)]
    (commit,), last = relayed(tmp_path, assignment(), script, [Decision()], ["state"])
    assert (commit.reports, commit.checkpoint.epoch) == ((REPORT,), 1)
    assert list(commit.manifest) == ["state"]
    assert (last.end.reason, last.manifest) == ("paused", None)


def test_a_lone_trial_is_dropped_once_its_lease_has_ended(tmp_path):
    with pytest.raises(Stale):
        relayed(tmp_path, assignment(), [Commit(Position(1), ())], [Decision(stale=True)])


def test_a_group_is_refilled_before_the_files_of_an_ended_trial_are_sent(tmp_path):
    script = [
        b"shared\n",
        SyncPoint({FIRST: News(end=DONE)}, takes_more=True),
        Ended(Outcome(), spent=False),
    ]
    refill = Lineup(joining=(assignment(SECOND, 2),))
    answers = [Decision(stale=True), refill, Lineup()]
    (log, leaving, ending), last = relayed(tmp_path, assignment(FIRST, 2), script, answers, ["m"])
    assert (log.log, log.trial, leaving.leaving) == (b"shared\n", None, (FIRST,))
    assert [(u.trial, u.end, list(u.manifest)) for u in ending.updates] == [(FIRST, DONE, ["m"])]
    assert last.end is None


def test_the_death_of_a_group_is_no_one_trials_own(tmp_path):
    script = [SyncPoint({FIRST: News()}, takes_more=True), b"crash\n", RunnerDied(1)]
    lineup = Lineup(staying=(FIRST,), joining=(assignment(SECOND, 3), assignment(THIRD, 3)))
    _, last = relayed(tmp_path, assignment(FIRST, 3), script, [lineup])
    assert isinstance(last.end, Death)
    assert (last.log, last.is_shared, last.manifest) == (b"crash\n", True, None)
