"""What the master makes of silences and failures, without a cluster or a clock."""

from types import SimpleNamespace as Namespace
from unittest import mock

import pytest

from dasktrain.core.state import events
from dasktrain.master.notifier import Notifier
from dasktrain.master.silences import Silences
from dasktrain.protocol.slot_messages import Silence


class Master:
    def __init__(self, **keys):
        self.now, self.told, self.leases = 1e6, [], {}
        keys = {"stall": None, "type": "search", "allow_failures": False} | keys
        recorder = mock.Mock(now=lambda: self.now, record_in=self._record)
        recorder.run.inputs = Namespace(
            plans={"fit": Namespace(step=Namespace(**keys))},
            pipeline=Namespace(notify="true"),
            stored=Namespace(smoke=False),
        )
        recorder.run.steps = {"fit": Namespace(in_progress={9: None})}
        self.notifier = Notifier(recorder, lambda: self.now)
        self.notifier._tell = lambda kind, text: self.told.append(kind)
        self.silences = Silences(recorder, Namespace(lease=self.leases.get), self.notifier)

    def _record(self, step, event):
        self.leases[event.number].running[0].attempts[-1].silent_since = event.since

    def start(self, number, nodes=1, history=({"epoch": 1},)):
        trial = Namespace(label=f"#{number}", ids={"number": number}, history=history)
        trial.status, trial.attempts = "running", [Namespace(silent_since=None)]
        gang = Namespace(step="fit", slots=[None] * nodes)
        self.leases[number] = Namespace(token=number, gang=gang, running=[trial])
        return trial

    def hear(self, number, seconds, node=0):
        return self.silences.hear(Silence(number, node, seconds))

    def is_unusual(self, number, seconds):
        assert self.hear(number, seconds) is None
        return self.leases[number].running[0].attempts[-1].silent_since is not None

    def end(self, *statuses):
        for status in statuses:
            ending = mock.Mock(events.TrialEnded, status=status, number=0, message="why")
            self.notifier.note_trial("fit", ending)


def test_a_silence_is_unusual_beside_those_that_have_ended_in_the_step():
    master = Master()
    master.start(0), master.start(1)
    assert [master.is_unusual(0, s) for s in (295, 300, 305, 0)] == [False, True, True, False]
    assert [master.is_unusual(1, s) for s in (3000, 3050)] == [False, True]
    assert master.told == ["stalled"]


@pytest.mark.parametrize(("status", "is_unusual"), [("finished", False), ("stopped", True)])
def test_only_a_trial_that_ends_well_shows_the_pace_of_silent_work(status, is_unusual):
    master = Master()
    trial = master.start(0, history=())
    assert not master.is_unusual(0, 3000)
    trial.status = status
    del master.leases[0]
    master.start(1, history=())
    assert master.is_unusual(1, 4000) == is_unusual


def test_a_trial_stalls_only_when_all_nodes_that_still_run_it_are_silent():
    master = Master(stall=10)
    master.start(0, nodes=2)
    assert [master.hear(0, 50, node=1), master.hear(0, 5), master.hear(0, 10)] == [None, None, 10]
    master.silences.note_end(0, 0)
    assert [master.hear(0, 0), master.hear(0, 55, node=1)] == [10, 10]
    assert master.hear("stale", 99) is None


def test_failing_trials_are_told_once_for_each_episode():
    master = Master()
    master.end("error", "finished", "error")
    assert not master.told
    for _ in range(10):
        master.now += 3000
        master.end("error")
    assert master.told == ["trials_failing"]
    master.now += 3600
    master.end("error")
    assert master.told == ["trials_failing"] * 2


@pytest.mark.parametrize("allowed", [False, True])
def test_one_failure_is_told_if_it_will_fail_the_step(allowed):
    master = Master(type="train", allow_failures=allowed)
    master.end("error")
    assert master.told == ([] if allowed else ["trials_failing"])
