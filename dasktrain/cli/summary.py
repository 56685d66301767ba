"""The summary of a run, which `status` prints, and `run` prints at its end."""

from __future__ import annotations

import itertools
import re
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dasktrain.cli.step_progress import ProgressMeter, StepProgress
from dasktrain.cli.terminal import can_redraw, write_line
from dasktrain.core.cause import cause
from dasktrain.core.state.run_state import RunState
from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.planning.dependencies import uses_after
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.store.node_list import NodeList
from dasktrain.views.figures import figure
from dasktrain.views.plans import in_words
from dasktrain.views.records import Describer, has_diverged
from dasktrain.views.repeats import Setting, branch_of, has_repeats, later_test, leading

_SHOWN_KEPT = 10
_SHOWN_FAILURES = 5
_SHOWN_METRICS = 4
_SHOWN_RUNNING = 32


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    if minutes < 60:
        return f"{minutes} min {seconds % 60 // 1:.0f} s"
    return f"{minutes // 60} h {minutes % 60} min"


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{k}={figure(v)}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()
    )


def time_left(progress: StepProgress) -> str:
    if progress.is_waiting:
        return "waiting for a slot"
    return _left(progress.seconds_left)


def _left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{duration(max(1, round(seconds))).replace('.0 s', ' s')} left"


def how_far(trial: TrialState, epochs: int | None, counter: str | None = None) -> str:
    """Describe a running trial's progress: its epoch and, if known, its step and time left."""
    epoch = f"{counter or 'epoch'} {trial.epoch}" + (f"/{epochs}" if epochs else "")
    reported, since = trial.attempts[-1].progress, trial.attempts[-1].silent_since
    silence = f"silent for {duration(time.time() - since)}" if since else ""
    if reported is None:
        place = f"step {trial.place}" if trial.work.reports_steps else epoch
        return f"{place}, {silence}" if silence else place
    step = f"step {max(reported.step, trial.place) if trial.work.reports_steps else reported.step}"
    parts = [
        "" if trial.work.epochs is None else epoch,
        step + (f"/{reported.steps}" if reported.steps else ""),
        silence or _left(reported.seconds_left),
    ]
    return ", ".join(filter(None, parts))


def count_done(progress: StepProgress, noun: str = "", ended: str = "") -> str:
    """How many trials have ended, or in a pausing search how many have started."""
    count, verb = (
        (progress.ended, ended) if progress.started is None else (progress.started, "started")
    )
    total = "" if progress.total is None else f"/{progress.total}"
    return " ".join(filter(None, (f"{count}{total}", noun, verb)))


def scores_of(metrics: Mapping[str, float], objectives: Mapping[str, str]) -> str:
    """The objectives' values as text, or the first two metrics if there is no objective."""
    return pairs({m: metrics[m] for m in objectives or list(metrics)[:2] if m in metrics})


def failure(trial: TrialState) -> str:
    return f"#{trial.number} failed: {cause(trial.message)}"


def running_trials(progress: StepProgress, max_lines: int) -> Iterator[str]:
    """Describe each running trial of a step on one line, using at most `max_lines` lines."""
    running = progress.running
    shown = running if len(running) <= max_lines else running[: max_lines - 1]
    rows = []
    for trial, epochs in shown:
        attempt = trial.attempts[-1]
        # "GPU-" and the first eight digits of the UUID are enough to tell GPUs apart.
        gpu_ids = ",".join(device[:12] for device in attempt.devices)
        rows.append(
            (
                f"{trial.label} {trial.plan.unit or ''}".rstrip(),
                attempt.host.partition(".")[0],
                f"GPU {gpu_ids}" if gpu_ids else "CPU",
                how_far(trial, epochs, progress.plan.step.progress),
                scores_of(trial.last_metrics, progress.plan.objectives),
            )
        )
    yield from aligned(rows)
    if more := len(running) - len(shown):
        yield f"and {more} more running"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def print_summary(describer: Describer) -> None:
    """Print a run's summary. On a terminal, long lines are wrapped between two scores."""
    width = shutil.get_terminal_size().columns if can_redraw() else None
    lines: list[str] = []
    for line in summary(describer):
        first, *rest = re.split(r"(?<=\S)  ", line) if width else [line]
        lines.append(first)
        for part in rest:
            if width and len(lines[-1]) + 2 + len(part) > width:
                lines.append("    ")
            lines[-1] += f"  {part}"
    write_line("\n".join(lines))


def summary(describer: Describer) -> Iterator[str]:
    run = describer.run
    died = " (its master is gone)" if describer.status != run.status else ""
    status: str = describer.status
    if describer.has_crashed:
        status, died = "crashed", died or f" ({run.message})"
    yield f"{run.inputs.pipeline.name}: {status}{died}"
    for name in run.inputs.plans:
        yield from _step_lines(describer, name)
    yield from _node_lines(describer)
    if not run.inputs.stored.smoke:
        yield f"Output: {describer.folder.output}"
        resume = f"dasktrain resume {shlex.quote(str(describer.folder.root))}"
        if describer.status == "stopped":
            yield f"To continue: {resume}"
        elif describer.status == "finished" and run.inputs.stored.reopens:
            yield f"To run the trials that `set` has added: {resume}"


def _node_lines(describer: Describer) -> Iterator[str]:
    node_list = NodeList.read(describer.folder)
    if describer.status != "running":
        yield from node_list.broken_gpus
        return
    yield "Nodes:" if node_list.nodes else "Nodes: none at the moment"
    for node in node_list.nodes:
        yield f"  {node.name}: {node.offer}" if node.offer else f"  {node.name}"
        shown = node.trials[:_SHOWN_RUNNING]
        more = [f"{len(node.trials) - len(shown)} more"] if shown != node.trials else []
        for line in filter(None, [shown and f"runs {in_words(shown + more)}", *node.notes]):
            yield f"    {line}"


def _step_lines(describer: Describer, name: str) -> Iterator[str]:
    step, status = describer.run.steps[name], describer.step_status(name)
    if status == "unstarted":
        yield f"{name}: unstarted{_what_it_waits_for(describer, name)}"
        return
    counts = Counter(
        "stopped for good" if trial.was_stopped_by_request else describer.trial_status(name, trial)
        for trial in step.trials.values()
    )
    plan = describer.run.inputs.plans[name]
    origins = Counter("reused" for trial in step.trials.values() if trial.reused_from is not None)
    origins.update("diverged" for t in step.trials.values() if has_diverged(t, plan.objectives))
    marks = filter(None, map(describer.run.outdated, step.trials.values()))
    origins.update(f"by {mark}" for mark in marks)
    tally = ", ".join(
        f"{count} {'failed' if kind == 'error' else kind}" for kind, count in counts.items()
    )
    keys = plan.step
    if tally and (budget := keys.epoch_budget):
        unit = keys.progress or "epochs"
        tally += f"; {describer.step(name)['num_epochs']:,} of {budget:,} {unit}"
    spent = step.elapsed(time.time()) if status == "running" else step.spent
    yield f"{name}: {status}, {duration(spent)}; trials: {tally or 'none'}" + (
        f" ({', '.join(f'{count} {how}' for how, count in origins.items())})" if origins else ""
    )
    if status == "running":
        progress = ProgressMeter(name).read(describer.run, time.time())
        count = count_done(progress, "trials have", "ended")
        yield f"  {count}, {time_left(progress)}".rstrip(", ")
        yield from (f"  {line}" for line in running_trials(progress, _SHOWN_RUNNING))
        interrupted = (t for t in step.waiting.values() if t.can_resume and t.attempts[-1].lost)
        for trial in itertools.islice(interrupted, _SHOWN_RUNNING):
            yield f"  {trial.label} waits with its checkpoint: {cause(trial.attempts[-1].lost)}"
    yield from _result_lines(describer, plan)
    failed = [trial for trial in step.trials.values() if trial.status == "error"]
    if status == "error" and not failed:
        yield f"  {cause(step.message)}"
    for trial in failed[:_SHOWN_FAILURES]:
        yield f"  {failure(trial)}"
    if len(failed) > _SHOWN_FAILURES:
        yield f"  and {len(failed) - _SHOWN_FAILURES} more failures"
    if failed and not describer.run.inputs.stored.smoke:
        words = ["dasktrain", "rerun", str(describer.folder.root), name, str(failed[0].number)]
        yield f"  To debug: {shlex.join(words)} --pdb"


def _what_it_waits_for(describer: Describer, name: str) -> str:
    run = describer.run
    awaited = [
        f"{each} (failed)" if describer.step_status(each) == "error" else each
        for each in run.inputs.plans[name].waits_for
        if not run.is_finished(each)
    ]
    return f"; waits for {in_words(awaited)}" if awaited and uses_after(run.inputs.pipeline) else ""


def _ancestry(run: RunState, plan: StepPlan, trial: TrialState) -> str:
    """Describe a trial's parent, and its branch if an earlier step merged several steps."""
    if (link := trial.plan.parent) is None:
        return ""
    if len(plan.parent_steps) > 1:
        return f" from {link['step_name']} #{link['worker_id']}"
    branch = branch_of(run, plan.name, trial)
    return f" from #{link['worker_id']}" + (f" (via {branch})" if branch else "")


def _scored_at(plan: StepPlan, trial: TrialState) -> str:
    if trial.scored_epoch in (None, trial.epoch):
        return ""
    return f"  (model of {plan.step.progress or 'epoch'} {trial.scored_epoch} of {trial.epoch})"


def _result_lines(describer: Describer, plan: StepPlan) -> Iterator[str]:
    run, is_search = describer.run, plan.step.type == "search"
    if not (settings := leading(run, plan.name)):
        return
    best = settings[0].trials[0]
    if is_search and (tested := later_test(run, plan.name, best)):
        later, setting = tested
        metrics = setting.headline(())[:_SHOWN_METRICS]
        where = " ".join(filter(None, (later, setting.trials[0].plan.unit)))
        yield f"  #{best.number} went on to score, in {where}:  {setting.text(metrics)}"
    if describer.step_status(plan.name) == "running":
        yield "  best so far:"
    for setting in settings[:_SHOWN_KEPT]:
        yield from _setting_lines(describer, plan, setting)
    if len(settings) > _SHOWN_KEPT:
        noun = "settings" if has_repeats(plan) else "kept"
        yield f"  and {len(settings) - _SHOWN_KEPT} more {noun}"
    if has_repeats(plan) and isinstance(plan.step.keep, int):
        kept = [trial.label for trial in run.kept(plan.name)]
        yield f"  kept, as the best single trials: {_some_of(kept)}"
    if is_search and (rivals := describer.scored_trials(plan.name)) > 1:
        objective = next(iter(plan.objectives))
        yield f"  The best {objective} was picked from {rivals:,} trials, so it is optimistic."


def _some_of(labels: list[str]) -> str:
    more = [f"and {len(labels) - _SHOWN_KEPT} more"] if len(labels) > _SHOWN_KEPT else []
    return " ".join(labels[:_SHOWN_KEPT] + more)


def _shown_metrics(setting: Setting, objectives: Mapping[str, str]) -> list[str]:
    """The objectives, then the test metrics that an evaluate step adds, then a few others."""
    deviations = {f"{metric}_std" for metric in setting.scores} - objectives.keys()
    ranked = sorted(
        (metric for metric in setting.scores if metric not in deviations),
        key=lambda m: (m not in objectives, not m.startswith("test"), m.startswith("train_")),
    )
    return ranked[: max(_SHOWN_METRICS, len(objectives))]


def _setting_lines(describer: Describer, plan: StepPlan, setting: Setting) -> Iterator[str]:
    trial, is_alone = setting.trials[0], len(setting.trials) == 1
    unit = f" {trial.plan.unit}" if trial.plan.unit else ""
    title = _some_of(list(map(describer.label, setting.trials))) + unit
    if len({str(each.plan.parent) for each in setting.trials}) == 1:
        title += _ancestry(describer.run, plan, trial)
    elif setting.branch:
        title += f" from {setting.branch}"
    scores = setting.text(_shown_metrics(setting, plan.objectives))
    yield f"  {title}  {scores}{_scored_at(plan, trial) if is_alone else ''}".rstrip()
    if trial.plan.hps and (trial.plan.index is not None or not is_alone):
        yield f"      {pairs(trial.plan.hps)}"
