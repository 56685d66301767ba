"""Why an attempt ends at a report."""

from types import SimpleNamespace

import pytest

from dasktrain.errors import Paused, Pruned
from dasktrain.runner.reports import Reporter


def reporter(*, pause_at=None, prune_at=None):
    assignment = SimpleNamespace(
        pause_at=pause_at, awaits_decision=True, objectives={"loss": "min"}
    )
    channel = SimpleNamespace(report=lambda report, _: report.epoch == prune_at)
    return Reporter(assignment, channel, None)


@pytest.mark.parametrize(("keys", "end"), [({"pause_at": 1}, Paused), ({"prune_at": 2}, Pruned)])
def test_a_pause_and_a_pruning_differ_and_are_raised_again_if_caught(keys, end):
    reports = reporter(**keys)
    reports.send({"loss": 1}, 1, last=False)
    for epoch in (2, 3):
        with pytest.raises((Paused, Pruned)) as raised:
            reports.send({"loss": 1}, epoch, last=False)
        assert raised.type is reports.ending is end


def test_the_last_report_is_no_rung():
    reports = reporter(pause_at=1)
    reports.send({"loss": 1}, 1, last=True)
    assert not reports.is_at_its_rung
