"""Several runs on shared machines: the real dispatchers, with pretend nodes, locks and trials.

Masters see each other only through tickets, which arrive late. A runner takes time to start, and
holds its GPUs' locks until it has ended.
"""

import dataclasses
import random
import time
from collections import Counter, defaultdict
from fractions import Fraction

from dasktrain.core import planning
from dasktrain.core.schedule import faults, outcomes, pool
from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import NodeState, SlotState
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.state.run_state import RunState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import ending_of
from dasktrain.protocol.attempt_types import Outcome, Position
from dasktrain.protocol.node_messages import Offer
from dasktrain.protocol.tickets import Machine, Ticket
from dasktrain.worker.sharing.ticket_files import _is_plausible
from tests.core.simulation import inputs_of, pipeline

TICK = 0.5


def fit(name="fit", trials=1000, seconds=10, saves=True, **resources):
    """A step whose trials take `seconds`, and save on request unless `saves` is false."""
    params = {"seconds": seconds, "saves": saves}
    space = {"params.x": {"uniform": [0, 1]}}
    search = {"type": "search", "trials": trials, "space": space, "sampler": "random"}
    return {"name": name, **search, "after": [], "params": params, "resources": {"gpus": 1} | resources}  # fmt: skip


class Lab:
    def __init__(self, seed=0, **gpus_by_machine):
        self.dice, self.now = random.Random(seed), 1000.0
        self.gpus = {name: tuple(map(str, range(n))) for name, n in gpus_by_machine.items()}
        self.runs = []
        self.locks = {}
        """By (machine, GPU), the runners that have it."""
        self.posted = defaultdict(dict)
        self.occupied = defaultdict(dict)
        self.preemptions = []

    def start(self, *steps, user="ann", priority=0, machines=None, cpus=64):
        run = LabRun(self, f"run{len(self.runs)}", user, steps, priority, machines or list(self.gpus), cpus)  # fmt: skip
        self.runs.append(run)
        return run

    @property
    def live(self):
        return [run for run in self.runs if run.is_live]

    def advance(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for run in self.dice.sample(self.live, len(self.live)):
                run.tick()
            self._check_bookings()

    def until(self, condition, seconds):
        """Returns how long it took."""
        began = self.now
        while not condition():
            assert self.now - began < seconds, [(r.name, r.gpus, r.finished) for r in self.live]
            self.advance(TICK)
        return self.now - began

    def _check_bookings(self):
        """Worked out from the runs' journaled state, and not from locks or slots."""
        users = defaultdict(list)
        for run in self.live:
            for step in run.state.steps.values():
                for trial in step.running.values():
                    last = trial.attempts[-1]
                    for host, gpus, _ in [(last.host, last.devices, ""), *last.other_slots]:
                        for gpu in gpus:
                            users[host, gpu].append((run.name, Fraction(str(min(step.gpus, 1)))))
        for shares in users.values():
            assert len({name for name, _ in shares}) == 1, shares
            assert sum(share for _, share in shares) <= 1, shares


@dataclasses.dataclass
class Runner:
    ready_at: float
    has_locks: bool = False
    has_claimed: bool = False


class LabRun:
    def __init__(self, lab, name, user, steps, priority, machines, cpus):
        self._lab, self.name, self.user = lab, name, user
        self._machines, self._cpus = machines, cpus
        self.state = RunState.beginning(inputs_of(pipeline(*steps, priority=priority)).stored)
        self._worked, self._starts = Counter(), 0
        self.notices = set()
        self.start_seconds = [0, 0.5]
        self.resume()

    def resume(self):
        lab, self._starts, self.is_live = self._lab, self._starts + 1, True
        self.dispatcher = Dispatcher(self._carry_out, lambda: lab.now, f"{self.name}-{self._starts}")  # fmt: skip
        self.dispatcher.owner = Ticket(f"{self.name}-{self._starts}", self.user, self.name)
        self._runners, self._open = {}, {}
        for name in self.state.inputs.plans:
            if not planning.is_settled(self.state, self.state.inputs.plans[name]):
                self._open[name] = StepDecisions(self.state, name, self.state.steps[name].apply, None, lab.now)  # fmt: skip
                self.dispatcher.add_step(self._open[name])
        for machine in self._machines:
            self._join(machine)

    def kill(self):
        self.is_live = False
        for slot in list(self._runners):
            self._unlock(slot)
        for tickets in self._lab.posted.values():
            tickets.pop(self.name, None)

    def lose_a_node(self):
        node = self._lab.dice.choice(self.dispatcher.nodes)
        for slot in node.slots:
            self._unlock(slot)
        self._lab.posted[node.name].pop(self.name, None)
        faults.node_lost(self.dispatcher, node, "lost", self._lab.now)
        self._join(node.name)

    def set(self, **keys):
        stored = self.state.inputs.stored
        self.state.apply(dataclasses.replace(stored, pipeline=stored.pipeline | keys))  # fmt: skip

    @property
    def priority(self):
        return self.state.inputs.pipeline.priority

    @property
    def gpus(self):
        """How many GPUs run a trial of this run."""
        leased = (slot for slot in self._runners if slot.gang.lease)
        return len({(slot.node.name, gpu) for slot in leased for gpu in slot.gpu_ids})

    @property
    def finished(self):
        steps = self.state.steps.values()
        return sum(t.status == "finished" for step in steps for t in step.trials.values())

    def _join(self, machine):
        node = NodeState(machine, Offer(machine, self._cpus, self._lab.gpus[machine]))
        node.machine = self._look_at(machine)
        self.dispatcher.add_node(node)

    def _look_at(self, machine):
        tickets = tuple(t for name, t in self._lab.posted[machine].items() if name != self.name)
        return Machine(machine, tickets, dict(self._lab.occupied[machine]))

    def _carry_out(self, order):
        if isinstance(order, pool.OpenSlot):
            self._runners[order.slot] = Runner(
                self._lab.now + self._lab.dice.choice(self.start_seconds)
            )
        elif isinstance(order, pool.Notice):
            self.notices.add(order.text)

    def tick(self):
        lab = self._lab
        for node in self.dispatcher.nodes:
            if ticket := node.ticket:  # others must not discard it; its time is the simulation's
                now = time.time() if ticket.since else 0
                assert _is_plausible(dataclasses.replace(ticket, since=now)), ticket
            if lab.dice.random() < 0.8:
                node.machine = self._look_at(node.name)
            leases = (slot.gang.lease for slot in node.slots if slot.gang.lease)
            node.saving_leases = frozenset(each.token for each in leases if _params(each)["saves"])
        for slot in list(self._runners):
            self._advance(slot)
        for name, decisions in list(self._open.items()):
            if ending := decisions.conclude(lab.now):
                assert ending.status == "finished", ending.message
                self.dispatcher.end_step(name)
                self.state.steps[name].apply(ending)
                del self._open[name]
        self.dispatcher.arrange(lab.now)
        for node in self.dispatcher.nodes:
            if ticket := node.ticket:  # others must not discard it; its time is the simulation's
                now = time.time() if ticket.since else 0
                assert _is_plausible(dataclasses.replace(ticket, since=now)), ticket
            if lab.dice.random() < 0.8:
                lab.posted[node.name].pop(self.name, None)
                lab.posted[node.name] |= {self.name: node.ticket} if node.ticket else {}
        if not self._open:
            self.kill()

    def _advance(self, slot):
        runner, gang, now = self._runners[slot], slot.gang, self._lab.now
        if slot.state is not SlotState.CLOSING and not runner.has_locks:
            self._lock(slot)
        if gang.lease and slot is gang.slots[0]:
            self._train(slot, gang.lease)
        if not gang.lease and slot.state is not SlotState.CLOSING and now >= runner.ready_at:
            if not runner.has_claimed:
                runner.has_claimed = True
                self.dispatcher.claim(slot, now)
            if gang.is_idle:
                self._start_a_trial(gang)
        if slot.state is SlotState.CLOSING and slot in self._runners:
            self._end(slot)

    def _start_a_trial(self, gang):
        now = self._lab.now
        if trial := self._open[gang.step].next_trial(gang.slots[0], now):
            self.dispatcher.start(gang, trial, now)
            for slot in gang.slots:
                self._runners[slot].has_claimed = False
        else:
            self.dispatcher.found_nothing(gang, now)

    def _train(self, slot, lease):
        (trial,), decisions, now = lease.trials, self._open[slot.gang.step], self._lab.now
        self._worked[trial] += TICK
        if self._worked[trial] >= _params(lease)["seconds"]:
            ending = ending_of(decisions.plan, trial, Outcome({"loss": 1.0}), now)
            outcomes.finish(self.dispatcher, lease, trial, ending)
        elif lease.token in slot.node.leaving_leases and _params(lease)["saves"]:
            position = Position(0, round(self._worked[trial] / TICK))
            decisions.checkpoint(trial, Checkpoint("upload", position, {}))
            self._lab.preemptions.append((now, self.name, lease.interruption))
            self._end(slot)

    def _lock(self, slot):
        locks, keys = self._lab.locks, [(slot.node.name, gpu) for gpu in slot.gpu_ids]
        taken = [key[1] for key in keys if any(run is not self for run, _ in locks.get(key, ()))]
        if taken:
            faults.gpus_failed(self.dispatcher, slot, dict.fromkeys(taken, "x"), "locked", self._lab.now)  # fmt: skip
        else:
            self._runners[slot].has_locks = True
            for key in keys:
                locks.setdefault(key, set()).add((self, slot))

    def _unlock(self, slot):
        for holders in self._lab.locks.values():
            holders.discard((self, slot))
        del self._runners[slot]

    def _end(self, slot):
        self._unlock(slot)
        faults.slot_ended(self.dispatcher, slot, None, self._lab.now)


def _params(lease):
    return lease.trials[0].plan.desc["params"]
