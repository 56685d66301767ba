"""Stands in for the master and its nodes around the real dispatcher, decisions and step order."""

import dataclasses
import itertools
from types import SimpleNamespace

from dasktrain.core import planning
from dasktrain.core.schedule import faults, outcomes, pool
from dasktrain.core.schedule.dispatcher import Dispatcher
from dasktrain.core.slots import NodeState, SlotState
from dasktrain.core.state.checkpoint import Checkpoint
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.core.steps.endings import ending_of
from dasktrain.master.steering import Steering
from dasktrain.protocol.attempt_types import Death, Outcome, Position
from tests.core.invariants import Invariants

EPOCHS = 4
FAULTS = (
    *("kill_runner", "lose_node", "break_future", "start_twice"),
    *("find_gpus_in_use", "damage_checkpoint", "refuse_files", "lack_memory"),
)
_TICK_SECONDS = 0.125
_MOST_TICKS = 200_000


class Crash(Exception):
    """The master is killed, just after it has recorded an event."""


class SimulatedMaster:
    """At each tick one slot, chosen by `dice`, does the next thing that it has to do.

    `faults` is the chance that the slot meets one of `FAULTS` instead. `spans` gives the nodes that
    a step's trials need, `per_lease` how many of them share a lease, and `import_seconds` how long
    its slots take to start. `user` is called at each tick, with the master's `Steering`.
    `report_every` gives the epochs between two reports of a desc, and `returns` what trials return.
    Each attempt idles for `start_seconds`. Unless it `asks` at its rung, it pauses there.
    """

    def __init__(
        self,
        world,
        dice,
        *,
        nodes,
        crash_after=None,
        faults=0.0,
        spans=(),
        per_lease=(),
        import_seconds=(),
        user=None,
        report_every=lambda desc: 1,
        returns=None,
        start_seconds=0,
        asks=True,
    ):
        self._start_seconds, self._asks = start_seconds, asks
        self._user, self._report_every, self._returns = user, report_every, returns
        self._import_seconds, self._ready_at = dict(import_seconds), {}
        self._world, self._dice, self._faults = world, dice, faults
        self._spans, self._per_lease = dict(spans), dict(per_lease)
        self._last_event = None if crash_after is None else len(world.log) + crash_after
        self.run = world.state()
        self._dispatcher = Dispatcher(self._carry_out, lambda: world.now, f"m{len(world.log)}")
        self._order = planning.StepOrder(self.run.inputs.plans)
        self._open, self._endings = {}, {}
        self._runners = {}
        """For each slot that is alive on its node: whether its claim is waiting for an answer."""
        self._invariants = Invariants(self.run, nodes, self._runners, self._open, self._spans)
        self._node_names = itertools.count()
        for offer in nodes:
            self._join(offer)

    def serve(self):
        for _ in range(_MOST_TICKS):
            self._world.now += _TICK_SECONDS
            self._begin_and_end_steps()
            if not self._open:
                return self.run
            if self._user:
                self._user(self.steering())
            if self._dice.random() < 0.3:  # a real master arranges only a few times a second
                self._dispatcher.arrange(self._world.now)
            if self._runners:
                slot = self._dice.choice(list(self._runners))
                if self._dice.random() < self._faults:
                    fault = self._dice.choice(FAULTS)
                    self._world.faults[fault] += bool(getattr(self, f"_{fault}")(slot))
                else:
                    self._advance(slot)
        raise AssertionError(f"{list(self._open)} never ended")

    # The master

    def steering(self):
        recorder = SimpleNamespace(run=self.run, now=lambda: self._world.now)
        recorder.record, recorder.record_in = self._record, self._emit
        steps = {
            name: SimpleNamespace(decisions=each, is_over=name in self._endings, wake=lambda: None)
            for name, each in self._open.items()
        }
        return Steering(recorder, steps)

    def _record(self, event):
        self._world.log.append((None, event))
        self.run.apply(event)

    def _begin_and_end_steps(self):
        for name, decisions in list(self._open.items()):
            if name not in self._endings and (ending := decisions.conclude(self._world.now)):
                self._endings[name] = ending
                self._dispatcher.end_step(name)
            if name in self._endings and not self._dispatcher.has_slots(name):
                del self._open[name]
                ending = self._endings[name]
                self._emit(name, ending)
                self._order.note_end(name, None if ending.status == "finished" else ending.message)
        while ready := self._order.begin_ready():
            for plan in ready:
                if planning.is_settled(self.run, plan):
                    self._order.note_end(plan.name, None)
                else:
                    self._open_step(plan.name)

    def _open_step(self, name):
        span = self._spans.get(name, 1)

        class Decisions(StepDecisions):
            @property
            def request(self):
                return super().request and dataclasses.replace(super().request, nodes=span)

        def emit(event):
            self._emit(name, event)

        world = self._world
        self._open[name] = Decisions(self.run, name, emit, world.objects.get, world.now)
        self._dispatcher.add_step(self._open[name])

    def _emit(self, name, event):
        self._world.log.append((name, event))
        self.run.steps[name].apply(event)
        self._invariants.after_event(name, event)
        if len(self._world.log) == self._last_event:
            raise Crash

    def _carry_out(self, order):
        if isinstance(order, pool.OpenSlot):
            self._runners[order.slot] = False
            importing = self._import_seconds.get(order.slot.gang.step, 0)
            self._ready_at[order.slot] = self._world.now + importing
            self._invariants.after_opening()

    def _join(self, offer):
        self._dispatcher.add_node(NodeState(f"node {next(self._node_names)}", offer))

    # A slot

    def _advance(self, slot):
        gang, now = slot.gang, self._world.now
        if slot.state is SlotState.CLOSING:
            self._end(slot, None)
        elif gang.lease and self._dispatcher.lease(gang.lease.token):
            self._refill(gang.lease)
            self._train(gang.lease, self._dice.choice(gang.lease.running))
        elif not gang.lease and now >= self._ready_at[slot]:
            if not self._runners[slot]:
                self._runners[slot] = True
                self._dispatcher.claim(slot, now)
            if gang.is_idle:
                self._start_trials(gang)

    def _start_trials(self, gang):
        decisions, now = self._open[gang.step], self._world.now
        for _ in range(self._per_lease.get(gang.step, 1)):
            if trial := decisions.next_trial(gang.slots[0], now):
                self._dispatcher.start(gang, trial, now)
        if gang.lease:
            self._runners |= dict.fromkeys(gang.slots, False)
        else:
            self._dispatcher.found_nothing(gang, now)

    def _refill(self, lease):
        decisions, gang, now = self._open[lease.gang.step], lease.gang, self._world.now
        while decisions.plan.max_group_size > 1 and self._dispatcher.may_refill(lease):
            if not (trial := decisions.next_trial(gang.slots[0], now)):
                return
            self._dispatcher.start(gang, trial, now)
            assert len({each.work.group_key for each in lease.running}) == 1
            assert len(lease.running) <= min(
                t.group_limit or t.work.group_size for t in lease.running
            )

    def _train(self, lease, trial):
        decisions, now = self._open[lease.gang.step], self._world.now
        if now <= trial.attempts[-1].start + self._start_seconds - _TICK_SECONDS / 2:
            return
        epoch = trial.epoch + self._report_every(trial.plan.desc)
        epochs = trial.plan.desc.get("params", {}).get("length", EPOCHS)
        outcome = (
            Outcome(self._returns, weights="model.pt") if len(trial.history) >= epochs else None
        )
        try:
            if outcome is None:
                metrics = self._world.metrics(trial.plan.desc, epoch)
                outcomes.note_report(self._dispatcher, lease)
                decisions.report(trial, epoch, metrics, False, now)
                if self._asks and decisions.asks_at_rungs:
                    decisions.at_rung(trial, now)
        except ArithmeticError as error:
            outcome = Outcome(error=str(error))
        if outcome or trial.pruned_by:
            self._end_attempt(lease, trial, outcome or Outcome())
        elif (is_due := trial.until and epoch >= trial.until) or epoch % 2 == 0:
            decisions.checkpoint(trial, Checkpoint("delivery", Position(epoch), {"a": str(epoch)}))
            if is_due:
                self._end_attempt(lease, trial, Outcome(reason="paused"))

    def _end_attempt(self, lease, trial, end):
        """As `master/attempts.py` does it, but with no files to store."""
        dispatcher, now = self._dispatcher, self._world.now
        is_outcome = isinstance(end, Outcome)
        if is_outcome and outcomes.settle_unfinished(dispatcher, lease, trial, end, now):
            return
        if not outcomes.settle_failure(dispatcher, lease, trial, end, now, self.others_have):
            ending = ending_of(self._open[lease.gang.step].plan, trial, end, now)
            outcomes.finish(dispatcher, lease, trial, ending)

    def _end_lease(self, lease, end):
        if len(lease.running) > 1:
            outcomes.settle_group_failure(self._dispatcher, lease, end, self._world.now)
        else:
            self._end_attempt(lease, lease.running[0], end)

    def others_have(self, module):
        return False

    def _end(self, slot, problem):
        faults.slot_ended(self._dispatcher, slot, problem, self._world.now)
        del self._runners[slot]

    # Faults. Each returns whether it could strike.

    def _kill_runner(self, slot):
        lease = slot.gang.lease
        if strikes := lease and lease.running:
            self._end_lease(lease, Death("killed"))
            assert self._dispatcher.lease(lease.token) is None
        return strikes

    def _refuse_files(self, slot):
        if lease := slot.gang.lease:
            self._dispatcher.take_back(
                lease, "node", "its files were refused: damaged", self._world.now
            )
        return lease

    def _lose_node(self, slot):
        faults.node_lost(self._dispatcher, slot.node, "lost", self._world.now)
        for other in [other for other in self._runners if other.node is slot.node]:
            del self._runners[other]
        self._join(slot.node.offer)
        return True

    def _break_future(self, slot):
        self._end(slot, "its future failed")
        return True

    def _start_twice(self, slot):
        if lease := slot.gang.lease:
            self._runners[slot] = True
            self._dispatcher.claim(slot, self._world.now)
        return lease

    def _find_gpus_in_use(self, slot):
        if strikes := slot.state is SlotState.STARTING and slot.gpu_ids:
            causes = {slot.gpu_ids[0]: "x"}
            faults.gpus_failed(self._dispatcher, slot, causes, "locked", self._world.now)
        return strikes

    def _lack_memory(self, slot):
        lease = slot.gang.lease
        if (
            strikes := lease
            and 0 < slot.gang.request.gpus < 1
            and self._dispatcher.lease(lease.token)
        ):
            self._end_lease(lease, Outcome(error="RuntimeError: CUDA out of memory"))
        return strikes

    def _damage_checkpoint(self, slot):
        lease = slot.gang.lease
        saved = [t for t in lease.trials if t.checkpoint and t.status == "running"] if lease else []
        if saved:
            outcomes.restart(
                self._dispatcher,
                lease,
                saved[0],
                "its checkpoint is damaged: zeroed",
                self._world.now,
            )
        return saved
