"""Starting a master for a request. The run folder is not changed until all checks have passed."""

from __future__ import annotations

import asyncio
import errno
import gc
import logging
import os
import shlex
import signal
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from dasktrain import disk
from dasktrain.core.search.earlier import uncopied_runs
from dasktrain.core.state.events import PipelineStored
from dasktrain.core.state.run_state import Inputs, RunState
from dasktrain.core.state.step_state import StepState
from dasktrain.errors import InputError, Interrupted, RunFailed
from dasktrain.launch import admission
from dasktrain.launch.admission import Drift
from dasktrain.launch.checking import Findings, begin_check, finish_check
from dasktrain.launch.preparing import Candidate, prepare
from dasktrain.launch.request import PipelineSource, Request
from dasktrain.master.config import MasterConfig, Observer
from dasktrain.master.recorder import Recorder
from dasktrain.nodes import credentials
from dasktrain.nodes.options import Options
from dasktrain.project.snapshot import source_reader
from dasktrain.protocol.slot_messages import Preload
from dasktrain.protocol.variables import Variables
from dasktrain.spec.checks.credentials import credential_variables
from dasktrain.spec.load.overrides import what_was_set
from dasktrain.spec.planning.auto import describe_settled
from dasktrain.spec.planning.plan import StepPlan
from dasktrain.spec.schema.track import require_mlflow
from dasktrain.store import registry, uploads
from dasktrain.store.earlier_runs import read_earlier_run
from dasktrain.store.journal import JournalWriter
from dasktrain.store.layout import RunFolder
from dasktrain.store.lock import RunLock
from dasktrain.store.reading import RunReader
from dasktrain.views.records import Describer
from dasktrain.worker.devices import make_offer, offered_gpus
from dasktrain.worker.preloading import preload_for
from dasktrain.worker.runners import Runners, claim_file_descriptors
from dasktrain.worker.scratch import Scratch

if TYPE_CHECKING:
    from dasktrain.master.serving import Master

_BUSY_EXIT_SECONDS = 5


def check(source: PipelineSource) -> tuple[Candidate, Findings]:
    """Perform all of a run's start-up checks without running a trial. Raises `InputError`."""

    async def in_runner() -> Findings:
        with closing(Scratch()) as scratch, closing(Runners(scratch)) as runners:
            gpu_ids = offered_gpus(None)
            runner = await begin_check(candidate, scratch, runners, gpu_ids)
            return await finish_check(candidate, runner, gpus_elsewhere=not gpu_ids)

    candidate = prepare(source, None)
    if candidate.inputs({}).pipeline.track:
        require_mlflow()
    for plan in candidate.plans.values():
        _check_earlier_runs(plan, None, candidate.source.project)
    return candidate, asyncio.run(in_runner())


def launch(request: Request, observer: Observer) -> RunFolder:
    """Run a master in this process, to the end. Raises a `DasktrainError` unless it finishes."""
    claim_file_descriptors()
    gc.disable()  # start-up makes little garbage; `_Launch._run` enables it again
    with closing(Scratch()) as scratch, closing(Runners(scratch)) as runners:
        return asyncio.run(_Launch(request, observer, scratch, runners).run())


class _Launch:
    def __init__(
        self, request: Request, observer: Observer, scratch: Scratch, runners: Runners
    ) -> None:
        self._request, self._observer = request, observer
        self._scratch, self._runners = scratch, runners
        self._recorder: Recorder | None = None
        self._master: Master | None = None
        self._interrupted: Interrupted | None = None

    async def run(self) -> RunFolder:
        out = self._request.out
        if self._request.smoke:
            out = self._scratch.new_path("smoke") / "run"
        candidate = prepare(self._request.source, out) if self._request.source else None
        folder = candidate.folder if candidate else RunFolder.find(out or "")
        try:
            with ExitStack() as stack:
                await self._run(candidate, folder, stack)
        except asyncio.CancelledError:
            if self._interrupted is None:
                raise
            raise self._interrupted from None
        except OSError as error:
            problem = f"{error.filename or folder.root}: {error.strerror or error}"
            problem += " (see `ulimit -n`)" if error.errno == errno.EMFILE else ""
            if self._recorder is None and not folder.reports.exists():
                raise InputError(problem) from None
            again = f"dasktrain resume {shlex.quote(str(folder.root))}"
            raise RunFailed(f"{problem}. Nothing is lost: fix that, then run `{again}`") from None
        return folder

    def _catch_signals(self) -> None:
        """Install the signal handlers, but only after file hashing, which blocks the loop."""
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number, task)
                signal.signal(number, _exit_if_busy)  # the loop's handler still runs too

    def _on_signal(self, number: signal.Signals, task: asyncio.Task[RunFolder]) -> None:
        signal.alarm(0)
        self._interrupted = _interruption(number)
        recorder = self._recorder
        is_running = recorder and recorder.run.status == "running" and not recorder.failure.done()
        if self._master and is_running:
            # Only a second SIGINT hurries the stop: batch systems often send SIGTERM twice.
            self._master.stop(self._interrupted, hurry_if_stopping=number == signal.SIGINT)
        else:
            task.cancel()

    async def _run(self, candidate: Candidate | None, folder: RunFolder, stack: ExitStack) -> None:
        """Validate, store and serve the run. `candidate` is `None` for `dasktrain resume`."""
        # Admit: compare the request with the run that the folder holds, if it holds one.
        admission.refuse_foreign(folder)
        reader, lock = RunReader(folder), None
        if folder.reports.exists():
            reader.refresh()  # a damaged or foreign folder is refused before it is locked
            lock = _locked(folder, stack)
        run = reader.refresh()
        if self._request.if_crashed and not (run and Describer(folder, run, False).has_crashed):
            raise InputError(f"{folder.root} has not crashed")
        if candidate:
            candidate = candidate.as_settled_in(run) if run else candidate
            known = run.inputs.stored.files if run else {}
            inputs = candidate.inputs(known, smoke=self._request.smoke)
            inputs = admission.with_set_keys(inputs, run, candidate.source.document)
        else:
            inputs = admission.as_stored(reader.read(), self._request.project, folder)
        if inputs.pipeline.track and not inputs.stored.smoke:
            require_mlflow()
        variables = Variables.of(inputs.pipeline)
        drift = Drift.of(run, inputs, self._request.flags)
        change = admission.admit(run, inputs, self._request.flags, folder, time.time(), drift)
        is_copy = not (run and run.master) or run.master.home != folder.root.stat().st_ino
        options = admission.resolved_options(self._request, run, is_copy=is_copy)
        gpu_ids = offered_gpus(options.gpu_ids) if options.runs_trials else ()
        unfinished = _unfinished_steps(run, inputs, change)
        redone = change and (inputs.plans if change.restart else change.redo)
        for plan in unfinished:
            step = run.steps.get(plan.name) if run and plan.name not in (redone or ()) else None
            _check_earlier_runs(plan, step, Path(inputs.stored.project))

        # Check: try new code in a runner, and see that the steps can get their nodes.
        self._catch_signals()
        checker = None
        if candidate and change:
            checker = await begin_check(candidate, self._scratch, self._runners, gpu_ids)
        elif options.runs_trials and unfinished:
            snapshot = folder.snapshot(inputs.stored.snapshot)
            self._start_fork_server(next(iter(unfinished)), snapshot, gpu_ids)
        # Dask takes a while to import, and meanwhile the runner imports the user's code.
        from dasktrain.master.serving import Master
        from dasktrain.nodes.providers import refuse_unservable

        offer = None
        if options.runs_trials:
            offer = make_offer(options.cpus, options.gpu_ids, labels=options.labels or ())
        join = credentials.credentials(folder, is_copy=is_copy)
        # Objects loaded so far live until exit, so the garbage collector can skip them.
        gc.freeze()
        gc.enable()
        findings = Findings()
        if candidate and checker:
            gpus_elsewhere = options.mode == "master" and not gpu_ids
            findings = await finish_check(candidate, checker, gpus_elsewhere=gpus_elsewhere)
        refuse_unservable(unfinished, offer, options)
        if options.scheduler:
            await self._check_scheduler(options.scheduler)

        # Store: only from here on is the run changed.
        if lock is None:
            disk.make_folder(folder.root, durable=True)
            lock = _locked(folder, stack)
            if folder.reports.exists():
                raise InputError(f"another master has just made a run in {folder.root}; try again")
        before = run.inputs if run else None
        lock.beat()  # raises if another master has taken over since the journals were read
        journal = _store(reader, run, candidate, change)
        recorder = self._recorder = Recorder(reader, journal, lock, self._observer.say)
        stack.callback(recorder.close)
        if not self._request.if_crashed and folder.stop_mark.exists():
            folder.stop_mark.unlink()
            disk.sync(folder.root)
        if (accepted := drift.event_for(recorder.run)) is not None:
            recorder.record(accepted)
        self._announce(recorder, before, drift)
        for choice in recorder.run.inputs.stored.settled:
            recorder.say(describe_settled(choice))
        if written := recorder.run.inputs.stored.written:
            lines = what_was_set(written, recorder.run.inputs.stored.pipeline)
            recorder.say(f"As changed by `dasktrain set`: {'; '.join(lines)}")
        for warning in findings.warnings:
            recorder.say_once(warning)
        _warn_of_unshared_credentials(recorder, options)
        if not inputs.stored.smoke:
            _register(recorder, is_detached=self._request.detach is not None)
        config = MasterConfig(
            options=options,
            offer=offer,
            variables=variables,
            join=join,
            security=self._request.security,
            scratch=self._scratch,
            runners=self._runners,
            observer=self._observer,
            detach=self._request.detach,
        )
        try:
            self._master = Master(recorder, config)
            await self._master.serve()
        finally:
            self._observer.close(folder, recorder.run)

    async def _check_scheduler(self, where: str) -> None:
        from dasktrain.nodes.external_cluster import ExternalScheduler
        from dasktrain.protocol.link import route_dask_logs

        route_dask_logs(logging.NullHandler())
        try:
            await ExternalScheduler(where, self._request.security).check(self._observer.say)
        except InputError as error:
            if self._request.options.scheduler:
                raise
            ways = "give another with --scheduler, or continue without one with --cpus or --listen"
            raise InputError(f"{error}. The run last used it; {ways}") from None

    def _start_fork_server(self, plan: StepPlan, snapshot: Path, gpu_ids: tuple[str, ...]) -> None:
        """Start the fork server early, so that it imports libraries while the master starts."""
        on_gpus = gpu_ids and plan.step.resources.gpus != 0
        preload = Preload.NOTHING if on_gpus else preload_for(plan, source_reader(snapshot))
        self._runners.start_fork_server(
            plan.step.resources.cpus, preload, Variables.of(plan.pipeline)
        )

    def _announce(self, recorder: Recorder, before: Inputs | None, drift: Drift) -> None:
        run = recorder.run
        name, where = run.inputs.pipeline.name, recorder.folder.root
        if self._request.smoke:
            recorder.say(
                f"Smoke test of {name}: a trial or two of each step, in a temporary folder"
            )
        elif before is None or run.restarted > before.stored.revision:
            recorder.say(f"Starting {name} in {where}")
        elif before.stored.revision == run.revision:
            redo = ", with the redo that it had begun" if self._request.flags.redo else ""
            recorder.say(f"Continuing {name} in {where}{redo}")
        else:
            forecast = admission.describe_update(run)
            recorder.say("\n".join([f"Updating {name} in {where}", *forecast]))
            changed = admission.content_changes(before, run.inputs, drift)
            kept = [step for step in run.inputs.plans if run.redone.get(step) != run.revision]
            if changed and kept:
                recorder.say(
                    f"Note: {', '.join(changed[:3])}. What is kept of {', '.join(kept)} was made "
                    "before that, and later steps load its weights with the code as it is now"
                )


def _register(recorder: Recorder, *, is_detached: bool) -> None:
    try:
        secrets = recorder.run.inputs.pipeline.secrets
        registry.register(recorder.folder, registry.Startup.here(secrets) if is_detached else None)
    except OSError as error:
        (recorder.say if is_detached else recorder.log)(
            f"Note: `ls --all` and `resume --crashed` will not find this run ({error}); "
            "set XDG_STATE_HOME to a folder that you can write"
        )


def _warn_of_unshared_credentials(recorder: Recorder, options: Options) -> None:
    pipeline = recorder.run.inputs.pipeline
    inherit = options.submits_jobs and pipeline.queues and pipeline.queues.system == "slurm"
    names = sorted(credential_variables(os.environ).keys() - pipeline.secrets)
    if names and options.mode == "master" and not inherit:
        recorder.say(
            f"Note: other nodes do not get {', '.join(names)} from here; if trials need one, list "
            "it in the pipeline's secrets"
        )


def _interruption(number: int) -> Interrupted:
    return Interrupted(signal.Signals(number).name, 130 if number == signal.SIGINT else 143)


def _exit_if_busy(number: int, _: object) -> None:
    """Force an exit unless the event loop handles the signal soon, as user code may block it."""

    def leave(*_: object) -> None:
        stopped = _interruption(number)
        os.write(2, f"{stopped} while it was busy; the same command continues\n".encode())
        os._exit(stopped.exit_status)  # as safe as `kill -9`

    signal.signal(signal.SIGALRM, leave)
    signal.alarm(signal.alarm(0) or _BUSY_EXIT_SECONDS)


def _check_earlier_runs(plan: StepPlan, step: StepState | None, project: Path) -> None:
    for name in uncopied_runs(step, plan):
        read_earlier_run(name, plan, project)


def _unfinished_steps(
    run: RunState | None, inputs: Inputs, change: PipelineStored | None
) -> dict[StepPlan, float | None]:
    """The steps that may still have trials to run, each with its GPUs per trial, if known."""
    if run is None or (change and change.revision != run.revision):
        return dict.fromkeys(inputs.plans.values())
    plans = inputs.plans.items()
    return {plan: run.steps[name].gpus for name, plan in plans if not run.is_finished(name)}


def _store(
    reader: RunReader,
    run: RunState | None,
    candidate: Candidate | None,
    change: PipelineStored | None,
) -> JournalWriter:
    """Recover a killed master's uploads, then store the code snapshot and the new pipeline."""
    folder = reader.folder
    if candidate and (written := candidate.source.file or candidate.source.script):
        disk.restrict_like(folder.root, written)  # most of a run's files repeat the pipeline
    journal = JournalWriter(folder.reports, "run", reader.run_journal.offset)
    if not folder.gitignore.exists():
        disk.write(folder.gitignore, "*\n", durable=True)
    if run:
        uploads.recover(folder, run)
    if candidate and not folder.snapshot(candidate.snapshot.name).exists():
        candidate.snapshot.write(folder.snapshot(candidate.snapshot.name), sync=True)
    elif candidate:
        candidate.snapshot.restrict(folder.snapshot(candidate.snapshot.name))
    if change:
        journal.append(change)
        journal.sync()
    return journal


def _locked(folder: RunFolder, stack: ExitStack) -> RunLock:
    lock = RunLock(folder)
    stack.callback(lock.release)
    return lock
