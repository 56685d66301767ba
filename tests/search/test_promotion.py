"""What `core` relies on when it pauses trials, checked at every turn of seeded searches."""

import dataclasses
import math
import random

import pytest

from dasktrain.search.promotion import Promoter, Promotion, SearchState
from dasktrain.search.view import SearchTrial, Standings
from dasktrain.spec.schema.algorithms import AshaSettings


def falling(number, epoch):
    return random.Random(number).random() + 1 / epoch


def noisy(number, epoch):
    return falling(number, epoch) + random.Random(f"{number} {epoch}").random()


def plateau(number, epoch):
    return 0.5


def diverging(number, epoch):
    return math.nan if number % 3 == 0 and epoch > number % 7 else noisy(number, epoch)


@dataclasses.dataclass
class Race:
    """Gives out turns as `core` does, on a clock on which an epoch takes one tick."""

    value: object = falling
    trials: float = math.inf
    budget: float | None = None
    length: int = 50
    knows_length: bool = True
    slots: int = 1
    keep: int = 1
    sign: int = 1
    interval: int = 1
    settings: AshaSettings = dataclasses.field(default_factory=lambda: AshaSettings(pause=True))

    def __post_init__(self):
        self.seen, self.pauses_at, self.turns = [], {}, []
        self.now = self.most_paused = 0
        self._ends_at = {}

    def run(self, ticks=math.inf):
        self._promote_due()
        while self.pauses_at and self.now < ticks:
            for number in self.pauses_at:
                if number not in self._ends_at and len(self._ends_at) < self.slots:
                    self._ends_at[number] = self.now + self._stop(number) - self.epoch(number)
            number = min(self._ends_at, key=self._ends_at.get)
            self.now = self._ends_at.pop(number)
            self._end_turn(number)
            self._promote_due()
        return self

    def epoch(self, number):
        return max(self.seen[number].curve, default=0)

    @property
    def epochs(self):
        return sum(self.epoch(trial.number) for trial in self.seen)

    def numbers(self, status):
        return [trial.number for trial in self.seen if trial.status == status]

    def promoter(self):
        length = self.length if self.knows_length or self.numbers("finished") else None
        promised = (
            max((until or length or 0) - self.epoch(number), 0)
            for number, until in self.pauses_at.items()
        )
        standing = SearchState(
            trials=Standings(self.seen),
            pauses_at=dict(self.pauses_at),
            sign=self.sign,
            keep=self.keep,
            may_begin=len(self.seen) < self.trials,
            length=length,
            budget=self.budget,
            spent=self.epochs + sum(promised),
        )
        return Promoter(self.settings, standing)

    def _promote_due(self):
        while turn := (promoter := self.promoter()).next_promotion():
            if needless := promoter.needless():
                for number in needless:
                    self._set(number, status="pruned")
                assert (self.promoter().next_promotion(), self.promoter().needless()) == (turn, [])
            self.most_paused = max(self.most_paused, len(self.numbers("paused")))
            number = len(self.seen) if turn.trial is None else turn.trial
            if turn.trial is None:
                if len(self.pauses_at) >= self.slots:
                    return
                self.seen.append(SearchTrial(number=number, hps={}, status="paused", performance={}, curve={}))  # fmt: skip
            assert self.seen[number].status == "paused"
            assert turn.until is None or turn.until > self.epoch(number)
            self._set(number, status="running")
            self.pauses_at[number] = turn.until
            self.turns.append(turn)

    def _stop(self, number):
        until = self.pauses_at[number] or self.length
        return min(math.ceil(until / self.interval) * self.interval, self.length)

    def _end_turn(self, number):
        stop = self._stop(number)
        curve = {e: self.value(number, e) for e in range(self.interval, stop + 1, self.interval)}
        self._set(number, status="finished" if stop == self.length else "paused", curve=curve)
        del self.pauses_at[number]

    def _set(self, number, **changes):
        self.seen[number] = dataclasses.replace(self.seen[number], **changes)


@pytest.mark.parametrize("seed", range(60))
def test_enough_trials_finish_within_any_budget_that_has_room_for_them(seed):
    dice = random.Random(seed)
    length, keep = dice.choice([1, 2, 4, 10, 27, 30]), dice.choice([1, 1, 2, 5])
    race = Race(
        value=dice.choice([falling, noisy, plateau]),
        trials=dice.choice([5, 12, math.inf]),
        budget=keep * length + dice.choice([0, 1, 7, 40, 120]),
        length=length,
        slots=dice.choice([1, 3, 8]),
        keep=keep,
        settings=AshaSettings(first_rung=dice.choice([1, 2, 5]), reduction_factor=dice.choice([2, 3, 4]), max_paused=dice.choice([1, 8])),
    ).run()  # fmt: skip
    assert len(race.numbers("finished")) >= keep
    assert race.epochs <= race.budget


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize("value", [falling, noisy, plateau, diverging])
def test_a_budget_is_nearly_all_spent_and_on_many_trials(value, slots):
    race = Race(value, budget=250, slots=slots).run()
    assert 230 <= race.epochs <= 250
    assert len(race.seen) > 80
    assert race.numbers("finished")
    assert race.most_paused <= 4 * race.settings.max_paused


@pytest.mark.parametrize("limit", [{"trials": 12}, {"trials": 100}, {"budget": 200}])
@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize("keep", [1, 3])
def test_the_best_trials_run_to_their_end(limit, slots, keep):
    race = Race(slots=slots, keep=keep, **limit).run()
    best = sorted(range(len(race.seen)), key=lambda number: falling(number, 1))[:keep]
    assert set(best) <= set(race.numbers("finished"))


def test_without_a_budget_a_third_goes_on_from_each_rung():
    race = Race(trials=12).run()
    assert [sum(race.epoch(n) >= rung for n in range(12)) for rung in (1, 3, 9, 27, 50)] == [12, 4, 2, 1, 1]  # fmt: skip


def test_a_plateau_neither_stops_every_trial_nor_promotes_every_one():
    race = Race(plateau, trials=81).run()
    assert race.numbers("finished") == [0]
    assert 9 <= sum(race.epoch(number) >= 3 for number in range(81)) <= 27


def test_an_endless_search_finishes_trials_as_it_goes_and_fills_its_slots():
    race = Race(noisy, slots=8, length=20).run(ticks=40)
    assert race.numbers("finished")
    assert len(race.pauses_at) >= 8


def test_eight_slots_idle_only_for_the_final():
    assert Race(noisy, budget=600, slots=8).run().now <= 600 / 8 + 50


def test_the_direction_max_mirrors_min():
    mirrored = Race(lambda number, epoch: -noisy(number, epoch), budget=150, sign=-1)
    assert mirrored.run().turns == Race(noisy, budget=150).run().turns


def test_a_diverged_trial_never_goes_on():
    race = Race(diverging, trials=60).run()
    for trial in race.seen:
        assert all(math.isfinite(trial.curve[rung]) for rung in (1, 3, 9, 27) if rung < race.epoch(trial.number))  # fmt: skip


def test_a_search_of_diverging_trials_ends_with_its_budget():
    race = Race(lambda number, epoch: math.nan, budget=100).run()
    assert race.epochs <= 100
    assert not race.numbers("finished")


@pytest.mark.parametrize("slots", [1, 8])
@pytest.mark.parametrize(("budget", "keep"), [(100, 1), (250, 1), (250, 3)])
def test_an_unknown_length_is_learned_in_time(budget, keep, slots):
    race = Race(noisy, budget=budget, keep=keep, slots=slots, knows_length=False).run()
    assert 0.75 * budget <= race.epochs <= budget
    assert len(race.numbers("finished")) >= keep


@pytest.mark.parametrize("slots", [1, 8])
def test_trials_that_report_rarely_keep_to_the_budget(slots):
    race = Race(noisy, budget=300, slots=slots, interval=5).run()
    assert 250 <= race.epochs <= 300


def test_a_spent_budget_lets_only_the_kept_trials_finish():
    race = Race(keep=2).run(ticks=30)
    race.trials, race.budget, given = 0, 0, len(race.turns)
    assert [turn.until for turn in race.run().turns[given:]] == [None, None]
    assert len(race.numbers("finished")) == 2


def test_a_budget_below_one_trial_still_gives_a_result():
    assert Race(budget=5).run().turns == [Promotion(None, 1), Promotion(0, None)]
