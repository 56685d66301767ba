"""Why an attempt ends at a report."""

from types import SimpleNamespace

import pytest

from dasktrain.errors import Paused, Pruned
from dasktrain.protocol.slot_messages import Decision
from dasktrain.runner.reports import Reporter


def reporter(*, pause_at=None, prune_at=None, answers=None):
    assignment = SimpleNamespace(
        pause_at=pause_at,
        awaits_decision=True,
        asks_at_rungs=bool(answers),
        objectives={"loss": "min"},
    )
    channel = SimpleNamespace(
        report=lambda report, _: report.epoch == prune_at, ask_at_rung=lambda: answers.pop(0)
    )
    return Reporter(assignment, channel, None)


@pytest.mark.parametrize(("keys", "end"), [({"pause_at": 1}, Paused), ({"prune_at": 2}, Pruned)])
def test_a_pause_and_a_pruning_differ_and_are_raised_again_if_caught(keys, end):
    reports = reporter(**keys)
    reports.send({"loss": 1}, 1, last=False)
    for epoch in (2, 3):
        with pytest.raises((Paused, Pruned)) as raised:
            reports.send({"loss": 1}, epoch, last=False)
        assert raised.type is reports.ending is end


def test_a_trial_asks_once_at_each_rung_and_goes_on_pauses_or_ends_as_it_is_told():
    reports = reporter(pause_at=1, answers=[Decision(pause_at=3), Decision(pause_at=3)])
    for epoch, is_at_its_rung in ((1, False), (2, False), (3, True), (3, True)):
        reports.send({"loss": 1}, epoch, last=False)
        assert reports.is_at_its_rung == is_at_its_rung
    with pytest.raises(Pruned):
        reporter(pause_at=1, answers=[Decision(pruned=True)]).send({"loss": 1}, 1, last=False)


def test_the_last_report_is_no_rung():
    reports = reporter(pause_at=1)
    reports.send({"loss": 1}, 1, last=True)
    assert not reports.is_at_its_rung
