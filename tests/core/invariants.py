"""What must hold at every moment of a simulated run. It is worked out from the pipeline, the
events and the runners that are alive, and not from the dispatcher's own books."""

import math
from collections import Counter
from fractions import Fraction

from dasktrain.core import events

ROUNDS = 7
"""How often other steps may fill every slot that there is, ahead of a step that should go first:
four times by the manual, and then while their slots wind down."""


class Invariants:
    def __init__(self, run, offers, runners, open_steps, spans):
        self._run, self._runners, self._open, self._spans = run, runners, open_steps, spans
        self._offers = {offer.host: offer for offer in offers}
        self._overtaken = Counter()

    def after_opening(self):
        self._assert_nothing_is_double_booked(
            (slot.gang.step, slot.node.offer.host, slot.cards) for slot in self._runners
        )

    def after_event(self, name, event):
        attempts = {  # the trials of one lease share their slot
            trial.attempts[-1].slot: (step, trial.attempts[-1].host, trial.attempts[-1].devices)
            for step in self._open
            for trial in self._run.steps[step].running.values()
        }
        self._assert_nothing_is_double_booked(attempts.values())
        if isinstance(event, events.StepOpened):
            assert all(map(self._run.is_finished, self._run.inputs.plans[name].waits_for))
        if isinstance(event, events.AttemptStarted):
            assert event.slot in {slot.name for slot in self._runners if slot.gang.step == name}
            earlier = self._run.steps[name].trials[event.number].attempts[:-1]
            assert all(attempt.end is not None for attempt in earlier), "it runs twice at once"
            self._assert_no_step_starves(name, event.time)

    def _needs(self, step):
        cpus = self._run.inputs.plans[step].step.resources.cpus
        return cpus, self._run.steps[step].gpus, self._spans.get(step, 1)

    def _assert_nothing_is_double_booked(self, users):
        cores, cards = Counter(), Counter()
        for step, host, its_cards in users:
            cpus, gpus, _ = self._needs(step)
            assert len(set(its_cards)) == math.ceil(gpus)
            assert set(its_cards) <= set(self._offers[host].gpu_ids)
            cores[host] += cpus
            for card in its_cards:
                cards[host, card] += Fraction(str(min(gpus, 1)))
        assert all(used <= self._offers[host].cpus for host, used in cores.items()), cores
        assert all(used <= 1 for used in cards.values()), cards

    def _assert_no_step_starves(self, starter, now):
        """Only an earlier step whose trials are no smaller may keep a step waiting without bound."""
        plans, theirs = self._run.inputs.plans, self._needs(starter)
        served = {slot.gang.step for slot in self._runners}
        for name, decisions in self._open.items():
            if name in served or decisions.demand(now) == 0 or not decisions.shape:
                self._overtaken[name] = 0
                continue
            is_larger = any(
                ours > other for ours, other in zip(self._needs(name), theirs, strict=True)
            )
            *size, span = self._needs(name)
            fits = sum(offer.slots(*size) > 0 for offer in self._offers.values()) >= span
            if fits and (is_larger or plans[name].position < plans[starter].position):
                slots = sum(offer.slots(*theirs[:2]) for offer in self._offers.values())
                self._overtaken[name] += 1 / slots
                assert self._overtaken[name] <= ROUNDS, f"{name} starves"
