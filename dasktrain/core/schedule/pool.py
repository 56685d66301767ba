"""The nodes, slots and leases of a run, and the instructions by which the master learns of changes.

None of this state is journaled: a new master starts with no slots.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from dasktrain.core.schedule.placement import Place
from dasktrain.core.slots import Gang, Lease, NodeState, ResourceRequest, Slot, SlotState
from dasktrain.core.state import events
from dasktrain.core.state.trial_state import TrialState
from dasktrain.core.steps.decisions import StepDecisions
from dasktrain.protocol.tickets import Ticket
from dasktrain.spec.pipeline import PipelineSpec

BACKOFF_SECONDS = 1.0
"""The wait before a node whose slot has failed, or a GPU that was locked, is tried again."""
THREAD_SECONDS = 2.0
"""After a slot has queued this long behind other Dask tasks, its step may open another slot."""
ERRORS_IN_A_ROW = 3
"""Consecutive trial errors that make a node suspect; one is enough if no trial reported there."""
CONVICTIONS = 2
"""A node is ruled out once this many trials have failed only there. A single one may be flaky."""


@dataclass(frozen=True)
class OpenSlot:
    """Instructs the slot's node to start a runner, which will then claim trials."""

    slot: Slot


@dataclass(frozen=True)
class CloseSlot:
    """Give the slot no more trials, and call `faults.slot_ended` once it has ended."""

    slot: Slot
    kill: bool
    """The runner is busy and has to be killed. An idle runner ends when its claim is refused."""


@dataclass(frozen=True)
class LeaseEnded:
    """Discard the lease's uploads. Any later message with its token is stale."""

    lease: Lease


@dataclass(frozen=True)
class UpdateNode:
    """Send the node its `ticket` and its `leaving_leases`, which have changed."""

    node: NodeState


@dataclass(frozen=True)
class Notice:
    """Show a message to the user. The same notice may come many times."""

    text: str
    only_for_the_log: bool = False


@dataclass(frozen=True)
class AppendToLog:
    """Add a line to a trial's own log."""

    step: str
    trial: TrialState
    text: str


Instruction = OpenSlot | CloseSlot | LeaseEnded | UpdateNode | Notice | AppendToLog


class Blame:
    """One step's record of which nodes have run its trials, and on which they have failed.

    A node that cannot run a step fails its trials at once, so it would take nearly all of them. A
    trial that fails on a suspect node is therefore retried on another, to see which is at fault.
    """

    def __init__(self) -> None:
        self.has_worked: set[NodeState] = set()
        self._errors: Counter[NodeState] = Counter()
        self._convictions: Counter[NodeState] = Counter()
        self._retried: dict[TrialState, dict[NodeState, str]] = defaultdict(dict)
        """The trials that are being retried elsewhere, each with its error on each node so far."""

    def is_suspect(self, node: NodeState) -> bool:
        return self._errors[node] >= (ERRORS_IN_A_ROW if node in self.has_worked else 1)

    def note_error(self, node: NodeState, trial: TrialState, cause: str, *, can_move: bool) -> bool:
        """Count an error. Returns True if the trial is to be retried on another node."""
        is_confirmed = trial in self._retried and node in self.has_worked
        if is_confirmed and not self.is_suspect(node):
            self._errors -= Counter(self._retried.pop(trial).keys())
            return False
        self._errors[node] += 1
        if can_move and self.is_suspect(node):
            self._retried[trial][node] = cause
            return True
        self._retried.pop(trial, None)
        return False

    def note_success(self, node: NodeState, trial: TrialState) -> dict[NodeState, str]:
        """Count a success. Returns the nodes that it proves faulty, with the error on each."""
        self.has_worked.add(node)
        errors = self._retried.pop(trial, {})
        self._convictions.update(errors.keys())
        del self._errors[node], self._convictions[node]
        return {each: why for each, why in errors.items() if self._convictions[each] >= CONVICTIONS}

    def suspended(self) -> Collection[NodeState]:
        """The suspect nodes that get no trials until one that failed there is rerun elsewhere."""
        for trial in [trial for trial in self._retried if trial.has_ended]:
            del self._retried[trial]
        return set(filter(self.is_suspect, (n for nodes in self._retried.values() for n in nodes)))


@dataclass(eq=False)
class StepShare:
    """A running step's share of the nodes, and its record of their failures."""

    decisions: StepDecisions
    gangs: list[Gang] = field(default_factory=list)
    """The step's gangs, without the closing ones."""
    request: ResourceRequest | None = None
    """The step's resource request per trial, as of the last `Dispatcher.arrange`."""
    is_over: bool = False
    rounds_passed_over: float = 0.0
    """How long earlier steps have starved this one of slots, in rounds (`ROUNDS_OF_PATIENCE`)."""
    retry_at: dict[NodeState, float] = field(default_factory=dict)
    breakdowns: Counter[NodeState] = field(default_factory=Counter)
    """How many of the step's slots have failed in a row, on each node."""
    blame: Blame = field(default_factory=Blame)
    waits_since: float | None = None
    """When the step began, or last closed a gang that had served it. `None` stands for now."""
    has_resumed_wrongly: bool = False

    @property
    def can_resume(self) -> bool:
        """Whether the step's trials lose nothing when they are stopped at a checkpoint."""
        return not (self.has_resumed_wrongly or self.decisions.state.pausing_has_ended)


class SlotPool:
    """Opens and closes slots and leases. `Dispatcher`, `outcomes` and `faults` decide when.

    `now` is always the wall time, which events record. `clock` measures delays, and never jumps.
    """

    def __init__(
        self, instruct: Callable[[Instruction], None], clock: Callable[[], float], master_id: str
    ) -> None:
        """`instruct` carries out an instruction, and must not call back into the pool.

        `master_id` keeps the names of slots and leases apart from those of an earlier master.
        """
        self.instruct, self.clock = instruct, clock
        self.owner = Ticket(master_id)
        """The part of the run's tickets that says whose they are."""
        self.nodes: list[NodeState] = []
        self.slots: dict[str, Slot] = {}
        self.steps: dict[str, StepShare] = {}
        self.is_winding_down = False
        """The run is stopping: no more trials start, and none is blamed for a lost attempt."""
        self._names = (f"{master_id}-{number}" for number in itertools.count())
        self._leases: dict[str, Lease] = {}
        self._more_are_joining = False
        self._broken_gpus: dict[str, tuple[str, str]] = {}
        """Each ruled-out GPU's label and the cause, by name, since several nodes may offer it."""

    @property
    def running_trials(self) -> int:
        return sum(len(lease.trials) for lease in self._leases.values())

    @property
    def pipeline(self) -> PipelineSpec | None:
        """The run's current pipeline, once a step has begun."""
        return next((step.decisions.plan.pipeline for step in self.steps.values()), None)

    def has_slots(self, step: str) -> bool:
        return any(slot.gang.step == step for slot in self.slots.values())

    # Nodes

    def add_node(self, node: NodeState) -> None:
        self.nodes.append(node)
        self._mark_broken_gpus(node)
        for gpu in node.offer.skipped_gpus:
            self.instruct(Notice(f"{node.offer.host} does not offer {gpu}"))

    def back_off(self, slot: Slot) -> None:
        """Open no slot of this slot's step on its node for a moment."""
        self.steps[slot.gang.step].retry_at[slot.node] = self.clock() + BACKOFF_SECONDS

    def rule_out(self, node: NodeState, step: str, why: str) -> None:
        if step not in node.unfit:
            node.unfit[step] = why
            self.instruct(Notice(f"{step}: {node.offer.host} takes no trials of this step: {why}"))

    def rule_out_gpu(self, node: NodeState, gpu: str, cause: str) -> None:
        name, label = node.name_of(gpu), f"GPU {gpu} of {node.offer.host}"
        if name not in self._broken_gpus:
            self._broken_gpus[name] = (label, cause)
            self.instruct(Notice(f"{label} is ruled out for this run: {cause}"))
            for each in self.nodes:
                self._mark_broken_gpus(each)

    def _mark_broken_gpus(self, node: NodeState) -> None:
        found = {gpu: self._broken_gpus.get(node.name_of(gpu)) for gpu in node.offer.gpu_ids}
        node.broken_gpus = {gpu: entry[1] for gpu, entry in found.items() if entry}

    def describe_broken_gpus(self) -> list[str]:
        return [f"{gpu} was ruled out: {cause}" for gpu, cause in self._broken_gpus.values()]

    def suspend_suspects(self, step: StepShare) -> None:
        """Give suspect nodes none of the step's trials, as long as another node can run them."""
        name, suspects = step.decisions.plan.name, step.blame.suspended()
        for node in self.nodes:
            is_suspended = node in suspects and self.has_trusted_node(step, besides=node)
            (node.suspended.add if is_suspended else node.suspended.discard)(name)

    def has_trusted_node(self, step: StepShare, besides: NodeState) -> bool:
        name, request = step.decisions.plan.name, step.decisions.request
        return self._more_are_joining or any(
            request and request.slots_on(node.working_offer) and not step.blame.is_suspect(node)
            for node in self.nodes
            if node is not besides and not node.is_draining and name not in node.unfit
        )

    # Slots

    def open(self, name: str, request: ResourceRequest, places: Sequence[Place]) -> None:
        step = self.steps[name]
        clock, plan = self.clock(), step.decisions.plan
        gang = Gang(
            name,
            request,
            opened_at=clock,
            late_at=clock + plan.pipeline.node_timeout,
            queued_at=clock + THREAD_SECONDS,
            fresh_process=plan.step.resources.fresh_process,
        )
        step.gangs.append(gang)
        gang.slots = [Slot(next(self._names), gang, node, gpu_ids) for node, gpu_ids in places]
        for slot in gang.slots:
            self.slots[slot.name] = slot
            slot.node.slots.append(slot)
            self.instruct(OpenSlot(slot))

    def close(self, gang: Gang) -> None:
        step = self.steps[gang.step]
        if gang in step.gangs:
            step.gangs.remove(gang)
            step.waits_since = step.waits_since if gang.is_new else None
            gang.is_new = False
            for slot in gang.slots:
                is_busy, slot.state = slot.state is not SlotState.IDLE, SlotState.CLOSING
                step.decisions.lanes.note_closed(slot.name)
                self.instruct(CloseSlot(slot, kill=is_busy))
            self._end_lease(gang)

    # Leases

    def lease(self, token: str) -> Lease | None:
        """The lease with this token, for as long as it has a running trial."""
        lease = self._leases.get(token)
        return lease if lease and any(t.status == "running" for t in lease.trials) else None

    def join(self, gang: Gang, trial: TrialState) -> None:
        """Add a trial to the gang's lease, which begins now if the gang has none."""
        if gang.lease is None:
            gang.lease, gang.is_new = Lease(next(self._names), gang), False
            self._leases[gang.lease.token] = gang.lease
            for slot in gang.slots:
                slot.state, slot.node.has_begun_a_trial = SlotState.LEASED, True
        gang.lease.trials.append(trial)
        gang.lease.starts += 1

    def leave(self, lease: Lease, trial: TrialState) -> None:
        """Remove a trial from its lease, which ends if that was the last one."""
        lease.trials.remove(trial)
        lease.leaving.discard(trial)
        if not lease.trials:
            self.release(lease.gang)

    def take_back(self, lease: Lease, loss: events.Loss, why: str, now: float) -> None:
        """End the lease, and record the attempts of its running trials as lost, of kind `loss`."""
        gang = lease.gang
        if self.is_winding_down:
            loss, why = "blameless", "the run stopped"
        elif lease.interruption and loss == "node":
            loss, why = "blameless", lease.interruption
            for trial in lease.running:
                self.instruct(AppendToLog(gang.step, trial, f"dasktrain: {why}"))
                text = f"{gang.step} {trial.label} will resume: {why}"
                self.instruct(Notice(text, only_for_the_log=True))
        self.release(gang)
        for trial in lease.trials:
            if trial.status == "running":
                self.steps[gang.step].decisions.lose(trial, loss, why, now)

    def release(self, gang: Gang) -> None:
        """End the gang's lease. A multi-node gang also closes, which ends all of its processes."""
        if len(gang.slots) > 1:
            self.close(gang)
        self._end_lease(gang)

    def _end_lease(self, gang: Gang) -> None:
        if lease := gang.lease:
            gang.lease = None
            del self._leases[lease.token]
            for slot in gang.slots:
                slot.state = SlotState.IDLE if slot.state is SlotState.LEASED else slot.state
            self.instruct(LeaseEnded(lease))
