import random
from collections import Counter

import pytest

from dasktrain.search import ranking
from dasktrain.search.asha import AshaPruner
from dasktrain.search.samplers import draw
from dasktrain.search.view import Search, SearchTrial
from dasktrain.spec.algorithms import AshaSettings
from dasktrain.spec.space import Domain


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
    def seen(curve):
        return SearchTrial(number=0, hps={}, status="running", performance={}, curve=curve)

    rivals = list(map(seen, others))
    view = Search(number=0, seed=0, space={}, objectives={"loss": "min"}, _others=lambda: rivals)
    return AshaPruner(AshaSettings(**settings)).prune(seen(curve), view)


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
        for count in range(len(entries)):
            hopeless = ranking.hopeless(entries[:count], keep)
            called += len(hopeless)
            assert not kept & set(hopeless)
    assert called
