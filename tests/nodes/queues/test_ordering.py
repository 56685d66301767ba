"""The decisions about jobs, with no queue."""

import math
import random
from collections import Counter

import pytest

from dasktrain.core.slots import ResourceRequest
from dasktrain.nodes.provider import Need
from dasktrain.nodes.queues.ordering import (
    FailureStreak,
    Host,
    PartitionOption,
    allocate,
    job_to_displace,
    jobs_to_submit,
)
from dasktrain.protocol.node_messages import Offer

THREE_TO_ONE = {"gpu": PartitionOption(0.75, 2), "cpu": PartitionOption(0.25, 16)}


def need(step, slots, cpus=1, gpus=0):
    return Need(step, ord(step), ResourceRequest(cpus, gpus), slots)


def waiting(job, cpus, gpu_ids=0):
    return Host(Offer("host", cpus, tuple(map(str, range(gpu_ids)))), job, False)


@pytest.mark.parametrize(("room", "gpu", "cpu"), [(1, 1, 0), (4, 3, 1), (8, 6, 2), (100, 75, 25)])
def test_jobs_are_spread_by_share(room, gpu, cpu):
    assert Counter(jobs_to_submit(THREE_TO_ONE, [], math.inf, room)) == Counter(gpu=gpu, cpu=cpu)


def test_equal_shares_take_turns():
    assert jobs_to_submit(dict.fromkeys("abc", PartitionOption(1, 1)), [], math.inf, 7) == list(
        "abcabca"
    )


def test_a_lost_job_is_replaced_in_its_own_partition():
    assert jobs_to_submit(THREE_TO_ONE, ["gpu"] * 6 + ["cpu"], math.inf, 1) == ["cpu"]
    assert jobs_to_submit(THREE_TO_ONE, ["gpu"] * 5 + ["cpu"] * 2, math.inf, 1) == ["gpu"]


def test_a_partition_that_cannot_do_the_step_leaves_its_share_to_the_rest():
    assert (
        jobs_to_submit(THREE_TO_ONE | {"cpu": PartitionOption(0.25, 0)}, [], math.inf, 4)
        == ["gpu"] * 4
    )
    assert jobs_to_submit({"cpu": PartitionOption(1, 0)}, [], math.inf, 4) == []


@pytest.mark.parametrize("seed", range(50))
def test_just_enough_is_ordered_and_all_of_it_is_needed(seed):
    dice = random.Random(seed)
    choices = {name: PartitionOption(dice.random(), dice.randint(1, 8)) for name in "abc"}
    missing, room = dice.randint(-2, 40), dice.randint(0, 12)
    slots = [choices[name].slots for name in jobs_to_submit(choices, [], missing, room)]
    assert len(slots) <= room
    assert len(slots) == room or sum(slots) >= missing
    assert not slots or sum(slots[:-1]) < missing
    jobs = [waiting(job, cpus) for job, cpus in enumerate(slots)]
    assert allocate([need("a", missing)], jobs).awaited == set(range(len(slots)))


def test_the_oldest_useful_jobs_keep_their_place_in_the_queue():
    jobs = [waiting("unfit", 1), waiting("old", 4), waiting("newer", 4), waiting("newest", 4)]
    assert allocate([need("a", 3, cpus=2)], jobs).awaited == {"old", "newer"}
    assert allocate([need("a", 0)], jobs).awaited == set()


def test_steps_side_by_side_do_not_count_on_the_same_room():
    needs = [need("a", 1, gpus=1), need("b", 5, gpus=0.5), need("c", math.inf), need("d", 1)]
    shares = allocate(needs, [waiting("job", 4, gpu_ids=2)])
    assert shares.missing == {"a": 0, "b": 3, "c": math.inf, "d": 1}


@pytest.mark.parametrize(
    ("jobs", "most_jobs", "missing", "awaited"),
    [(0, 9, 2, 0), (1, 9, 1, 1), (2, 9, 2, 2), (3, 3, 0, 2), (5, 9, 0, 4), (0, 1, 0, 0)],
)
def test_jobs_for_two_node_trials_are_wanted_only_in_pairs(jobs, most_jobs, missing, awaited):
    pairs = Need("a", 0, ResourceRequest(1, 0, nodes=2), 2)
    shares = allocate([pairs], [waiting(job, 1) for job in range(jobs)], most_jobs)
    assert (shares.missing["a"], shares.awaited) == (missing, set(range(awaited)))


def test_a_step_that_no_job_can_serve_takes_a_place_but_never_an_earlier_steps_last():
    on_cpus, on_gpus = need("b", 9, cpus=4), need("c", 1, gpus=1)
    one, two = [waiting("old", 4)], [waiting("old", 4), waiting("new", 4)]
    assert job_to_displace([on_cpus, on_gpus], two) == "new"
    assert job_to_displace([on_cpus, on_gpus], one) is None
    assert job_to_displace([need("a", 1, gpus=1), on_cpus], one) == "old"
    assert job_to_displace([on_cpus], two) is None


def pauses_until_given_up(streak):
    now, is_backing_off = 0, []
    while streak.add("refused", submitted=now, now=now) and not streak.given_up:
        is_backing_off.append(
            next(wait for wait in range(1000) if not streak.is_backing_off(now + wait))
        )
        now += is_backing_off[-1]
    return is_backing_off


def test_a_partition_that_never_worked_gets_three_tries():
    assert pauses_until_given_up(FailureStreak()) == [2, 4]


def test_a_partition_that_has_worked_outlasts_an_outage():
    streak = FailureStreak()
    streak.clear()
    assert pauses_until_given_up(streak) == [2, 4, 8, 16, 32, 64, 128, 256, 300]
    streak.clear()
    assert not streak.given_up


def test_jobs_that_were_out_together_fail_as_one_try():
    streak = FailureStreak()
    counted = [streak.add(f"job {n}", submitted=n, now=10 + n) for n in range(8)]
    assert counted == [True] + [False] * 7
    assert (streak.count, streak.cause) == (1, "job 0")
