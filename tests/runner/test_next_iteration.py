"""A function that must make way stops as its next epoch begins, and not after its last."""

import pytest

from dasktrain.errors import Stopped
from dasktrain.runner import call_sites


def for_loop(done, report):
    for epoch in range(3):
        done.append(epoch)
        report(epoch)
    done.append("end")


def while_loop(done, report):
    while len(done) < 3:
        done.append(len(done))
        report(done[-1])
    done.append("end")


def breaking(done, report):
    while True:
        done.append(len(done))
        report(done[-1])
        if len(done) == 3:
            break
    done.append("end")


def in_the_last_batch(done, report):
    for epoch in range(3):
        done.append(epoch)
        for batch in range(2):
            if batch:
                report(epoch)
    done.append("end")


def through_a_helper(done, report):
    def run_epoch(epoch):
        done.append(epoch)
        report(epoch)

    for epoch in range(3):
        run_epoch(epoch)
    done.append("end")


@pytest.mark.parametrize("train", [for_loop, while_loop, breaking, in_the_last_batch, through_a_helper])  # fmt: skip
@pytest.mark.parametrize(("asked", "expected"), [(0, [0]), (1, [0, 1]), (2, [0, 1, 2, "end"])])
def test_no_work_follows_the_checkpoint_unless_the_loop_is_over(train, asked, expected):
    def stop():
        raise Stopped

    done = []
    try:
        train(done, lambda epoch: epoch == asked and call_sites.before_the_next_iteration(stop))
    except Stopped:
        assert asked < 2
    assert done == expected
