"""What must hold at every moment of a simulated run. It is worked out from the pipeline, the
events and the runners that are alive, and not from the dispatcher's own books."""

import math
import operator
from collections import Counter, defaultdict
from fractions import Fraction

from dasktrain.core.state import events

ROUNDS = 7
"""How often another step may fill every slot that there is, ahead of a step that should go first:
four times by the manual, and then while their slots wind down."""


class Invariants:
    def __init__(self, run, offers, runners, open_steps, spans):
        self._run, self._runners, self._open, self._spans = run, runners, open_steps, spans
        self._offers = {offer.host: offer for offer in offers}
        self._overtaken = defaultdict(Counter)

    def after_opening(self):
        self._assert_nothing_is_double_booked(
            (slot.gang.step, slot.node.offer.host, slot.gpu_ids, slot.gang.request.gpus)
            for slot in self._runners
        )

    def after_event(self, name, event):
        attempts = {  # the trials of one lease share their slot
            last.slot: (step, last.host, last.devices, trial.least_gpus)
            for step in self._open
            for trial in self._run.steps[step].running.values()
            for last in trial.attempts[-1:]
        }
        self._assert_nothing_is_double_booked(attempts.values())
        if isinstance(event, events.StepOpened):
            assert all(map(self._run.is_finished, self._run.inputs.plans[name].waits_for))
        if isinstance(event, events.AttemptStarted):
            (slot,) = (s for s in self._runners if (s.name, s.gang.step) == (event.slot, name))
            trial = self._run.steps[name].subject_of(event)
            assert 1 + len(event.other_slots) == self._spans.get(name, 1)
            least = trial.least_gpus
            assert slot.gang.request.gpus == max(least, self._run.steps[name].gpus)
            earlier = trial.attempts[:-1]
            assert all(attempt.end is not None for attempt in earlier), "it runs twice at once"
            self._assert_no_step_starves(name, event.time)

    def _needs(self, step):
        cpus = self._run.inputs.plans[step].step.resources.cpus
        return cpus, self._run.steps[step].gpus, self._spans.get(step, 1)

    def _assert_nothing_is_double_booked(self, users):
        cores, gpu_ids = Counter(), Counter()
        for step, host, its_gpus, least_gpus in users:
            cpus, gpus, _ = self._needs(step)
            gpus = max(gpus, least_gpus)
            assert len(set(its_gpus)) == math.ceil(gpus)
            assert set(its_gpus) <= set(self._offers[host].gpu_ids)
            cores[host] += cpus
            for gpu in its_gpus:
                gpu_ids[host, gpu] += Fraction(str(min(gpus, 1)))
        assert all(used <= self._offers[host].cpus for host, used in cores.items()), cores
        assert all(used <= 1 for used in gpu_ids.values()), gpu_ids

    def _fits_beside(self, step, others):
        """Whether a trial of `step` would have room if only the slots of `others` were open."""
        (cpus, gpus, span), nodes = self._needs(step), 0
        for host, offer in self._offers.items():
            cores, gpu_ids = offer.cpus, dict.fromkeys(offer.gpu_ids, 1)
            for slot in self._runners:
                if slot.node.offer.host == host and slot.gang.step in others:
                    their_cpus, their_gpus, _ = self._needs(slot.gang.step)
                    cores -= their_cpus
                    for gpu in slot.gpu_ids:
                        gpu_ids[gpu] -= Fraction(str(min(their_gpus, 1)))
            usable = sum(left >= Fraction(str(min(gpus, 1))) for left in gpu_ids.values())
            nodes += cores >= cpus and usable >= math.ceil(gpus)
        return nodes >= span

    def _is_larger(self, step, other):
        return any(map(operator.gt, self._needs(step), self._needs(other)))

    def _before(self, step):
        """The earlier steps that are asking for room."""
        plans = self._run.inputs.plans
        asking = (name for name, decisions in self._open.items() if decisions.request)
        return {name for name in asking if plans[name].position < plans[step].position}

    def _is_held_up_by(self, name, starter):
        """A step may wait for earlier steps whose trials are no smaller, and let a later step have
        the turn that it has waited for among small trials. Nothing else may keep it waiting."""
        earlier = self._before(name)
        if starter in earlier:
            rightful = {other for other in earlier if not self._is_larger(name, other)}
            return starter not in rightful and self._fits_beside(name, rightful)
        has_its_turn = any(self._is_larger(starter, s) for s in self._before(starter) - {name})
        return not has_its_turn and self._fits_beside(name, earlier)

    def _assert_no_step_starves(self, starter, now):
        served = {slot.gang.step for slot in self._runners}
        for name, decisions in self._open.items():
            if name in served or decisions.demand(now) == 0 or not decisions.request:
                self._overtaken[name].clear()
            elif self._is_held_up_by(name, starter):
                slots = sum(
                    offer.slots(*self._needs(starter)[:2]) for offer in self._offers.values()
                )
                self._overtaken[name][starter] += 1 / slots
                assert self._overtaken[name][starter] <= ROUNDS, f"{name} starves"
