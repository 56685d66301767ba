import operator
import random
from collections import Counter

import pytest

from dasktrain.core.steps.retention import Contest
from dasktrain.search import ranking
from dasktrain.search.asha import AshaPruner
from dasktrain.search.samplers import draw
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.schema.algorithms import AshaSettings
from dasktrain.spec.schema.space import Domain


def draws(**domain):
    return [draw({"x": Domain(**domain)}, seed, {})["x"] for seed in range(2000)]


def test_whole_ranges_include_both_ends_evenly():
    counts = Counter(draws(int=[1, 4]))
    assert sorted(counts) == [1, 2, 3, 4]
    assert min(counts.values()) > 430
    assert set(draws(logint=[1, 8])) == set(range(1, 9))


def test_a_logarithmic_range_spreads_over_its_decades():
    values = draws(loguniform=[1e-4, 1.0])
    assert 1e-4 <= min(values) <= max(values) <= 1
    assert sum(value < 1e-2 for value in values) == pytest.approx(1000, abs=80)


def verdict(curve, others, **settings):
    def seen(number, curve):
        return SearchTrial(number=number, hps={}, status="running", performance={}, curve=curve)

    rivals = [seen(number, other) for number, other in enumerate(others, 1)]
    view = Search(number=0, seed=0, space={}, objectives={"loss": "min"}, _others=lambda: rivals)
    return AshaPruner(AshaSettings(**settings)).prune(seen(0, curve), view)


def test_asha_passes_the_best_third_at_rungs_only():
    others = [{1: value, 2: 0, 3: 0} for value in (1, 2, 3, 4, 5)]
    assert [verdict({1: value}, others) for value in (0, 1.5, 2.5, 9)] == [False, False, True, True]
    assert not verdict({1: 0, 2: 9}, others)
    assert verdict({1: 0, 2: 9, 3: 9}, others)
    assert not verdict({1: 9}, others, first_rung=2)
    assert not verdict({1: 9}, [])


def test_a_trial_that_skips_a_rung_meets_it_with_its_next_report():
    assert verdict({2: 0, 4: 9}, [{2: 1, 4: 1}, {2: 1, 4: 2}])


@pytest.mark.parametrize("keep", [1, 3, "front"])
@pytest.mark.parametrize("objectives", [1, 2, 3])
def test_what_is_called_hopeless_is_never_kept_later(keep, objectives):
    called = 0
    for seed in range(40):
        chance = random.Random(seed)
        entries = [
            ranking.Entry(
                tuple(chance.randrange(5) for _ in range(objectives)), n, str(chance.randrange(9))
            )
            for n in chance.sample(range(14), 14)
        ]
        kept = set(ranking.kept(entries, keep))
        contest = Contest(keep)
        hopeless = {number for entry in entries for number in contest.add(entry)}
        called += len(hopeless)
        assert not kept & hopeless
    assert called


def random_entries(seed, objectives):
    """Odd seeds give many ties and repeated points, and even ones long fronts."""
    chance, entries = random.Random(seed), []
    for number in chance.sample(range(60), 60):
        costs = [chance.randrange(5 if seed % 2 else 40) for _ in range(objectives)]
        if objectives > 1 and seed % 2 == 0:
            costs[-1] = chance.randrange(8) - sum(costs[:-1])
        entries.append(ranking.Entry(tuple(costs), number, str(chance.randrange(25))))
    return entries


def ahead_of(entry, entries):
    no_worse = (e for e in entries if all(map(operator.le, e.costs, entry.costs)))
    return [other for other in no_worse if other.costs != entry.costs]


@pytest.mark.parametrize("keep", [1, 2, 5, "front"])
@pytest.mark.parametrize("objectives", [2, 3])
def test_a_contest_gives_up_on_an_entry_as_soon_as_comparing_all_pairs_would(keep, objectives):
    for seed in range(20):
        contest, left = Contest(keep), []
        for entry in random_entries(seed, objectives):
            left.append(entry)
            ahead = {each: {other.point for other in ahead_of(each, left)} for each in left}
            enough = 1 if keep == "front" else keep
            lost = [e for e, points in ahead.items() if e.point in points or len(points) >= enough]
            assert contest.add(entry) == sorted(each.number for each in lost)
            left = [each for each in left if each not in lost]


@pytest.mark.parametrize("objectives", [2, 3])
def test_each_front_is_what_nothing_but_the_earlier_fronts_dominates(objectives):
    for seed in range(20):
        left = random_entries(seed, objectives)
        for front in ranking.fronts(list(left)):
            expected = [entry for entry in left if not ahead_of(entry, left)]
            assert front == sorted(expected, key=lambda entry: (entry.costs[0], entry.number))
            left = [entry for entry in left if entry not in front]
        assert not left
