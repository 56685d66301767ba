"""The outer loop: stages and their intervals, validation, the best weights, and checkpoints."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed

from dasktrain import stop_signal
from dasktrain.errors import Paused, Pruned, Stopped, TrialError
from dasktrain.protocol.attempt_types import Position, Progress
from dasktrain.ranks import on_any_rank
from dasktrain.seeds import derive_seed, generators_kept, seed_all
from dasktrain.training.checkpoint.files import (
    BEST,
    CHECKPOINT,
    HISTORY,
    Row,
    SavedState,
    count_rows,
    history_csv,
)
from dasktrain.training.checkpoint.saver import Files, Saver
from dasktrain.training.inference.evaluation import Scores, score
from dasktrain.training.job import Sink
from dasktrain.training.loop.schedule import most_steps, steps_of_stages
from dasktrain.training.loop.state import State
from dasktrain.training.modes import modes_of, set_modes
from dasktrain.training.scoring.goals import objective_goals
from dasktrain.training.scoring.metrics import as_number
from dasktrain.training.setup import Setup

_PROGRESS_SECONDS = (2.0, 60.0)
"""The shortest and longest time between progress messages. Each one adds to the journal."""


@dataclass
class Interval:
    """The results of the training that makes one row of the history, which is usually an epoch."""

    metrics: dict[str, float]
    is_validated: bool


class _ValidationInterrupted(Exception):
    """The trial was asked to stop while it validated."""


class Loop:
    """Trains one model. In a parallel trial each rank runs a loop; only rank 0 has a `sink`.

    `listen` turns SIGTERM into a request to save and stop. Until then, SIGTERM kills the process.
    """

    def __init__(self, setup: Setup, sink: Sink | None, listen: Callable[..., None]) -> None:
        self._setup, self._sink, self._job = setup, sink, setup.job
        self._goal = objective_goals(setup.job.objectives)[0]
        self._saver = Saver(sink, setup.job.scratch, setup.job.folder)
        self._state = state = State(setup, SavedState.read(setup.job.folder / CHECKPOINT))
        self._training = state.training
        self._has_step_column = any(stage.validate_steps for stage in state.stages)
        self._saved_at = self._position
        self._has_met_obstacle = False
        with state.exit_hooks.on_exceptions():
            if state.best_epoch and count_rows(setup.job.folder / BEST) != state.best_epoch:
                raise TrialError(f"{BEST} is not from the same moment as {CHECKPOINT}")
        if state.is_in_interval or state.history:
            setup.log(f"continuing after {self._moment}")
        self._start_time = self._save_time = self._progress_time = time.monotonic()
        self._group: Any = None
        if setup.replica.processes > 1 and torch.distributed.get_backend() != "gloo":
            # A gloo group, so that the all-reduce after each step does not wait for the GPU.
            self._group = torch.distributed.new_group(backend="gloo")
        self._listen, self._has_stepped = listen, False
        listen()

    def run(self) -> dict[str, float]:
        """Train, or resume from the checkpoint, and return the metrics of the saved weights."""
        with self._cleaning_up():
            while self._begin_interval():
                self._train()
                interval = self._end_training()
                if interval.is_validated:
                    self._validate(interval)
                self._report(interval)
                if not self._is_over:
                    self._checkpoint(interval)
            performance = self._finish()
        return self._exit(performance)

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        """Close the loaders and the saver, and tell `on_exit` of any exception."""
        state = self._state
        with state.exit_hooks.on_exceptions():
            with contextlib.closing(self._saver), contextlib.closing(state):
                try:
                    yield
                except (Pruned, TrialError):
                    if self._sink and state.history:
                        self._saver.commit_history(self._saved_at, history_csv(state.history))
                    raise
            if state.callbacks.hooks("on_exit"):
                self._setup.replica.gather(None)  # another rank may yet fail in `on_end`

    def _exit(self, performance: dict[str, float]) -> dict[str, float]:
        self._training.metrics = dict(performance)
        self._state.exit_hooks.call("finished")
        return performance

    @property
    def _is_over(self) -> bool:
        return self._training.stopping and self._training.stage == len(self._state.stages) - 1

    @property
    def _position(self) -> Position:
        return Position(len(self._state.history), self._training.step)

    @property
    def _moment(self) -> str:
        is_by_steps = self._state.is_in_interval or self._has_step_column
        return f"step {self._training.step}" if is_by_steps else f"epoch {self._state.epoch}"

    def _begin_interval(self) -> bool:
        """Begin the next interval, in the next stage if this one is over. `False` at the end."""
        state = self._state
        if state.is_in_interval:  # resumed in the middle of one
            return True
        if self._is_over:
            return False
        if self._training.stopping:
            if self._keeps_earlier_weights:
                state.load_weights(self._saver.best())
            self._saver.forget_best()
            state.open_next_stage()
        state.begin_interval()
        return True

    def _train(self) -> None:
        state, (least, most) = self._state, _PROGRESS_SECONDS
        is_timed = bool(self._job.trainer.checkpoint_seconds)
        before = time.monotonic()
        for _ in state.stepper.steps(state.callbacks.hooks("on_batch_end")):
            now = time.monotonic()
            state.totals.train_seconds, before = state.totals.train_seconds + now - before, now
            gap = min(max((now - self._start_time) / 10, least), most)
            if self._sink and now - self._progress_time >= gap:
                self._progress_time = now
                self._sink.report_progress(self._progress())
            if not self._has_stepped:
                self._has_stepped = True
                self._meets_obstacle()
            is_due = is_timed and self._is_checkpoint_due and not self._has_met_obstacle
            # The last step is followed by a checkpoint anyway, and a busy disk is not waited for.
            self._save_or_stop(
                is_due=is_due and not (state.stepper.is_interval_over or self._saver.is_writing)
            )
        state.totals.kind = state.stage.task.kind

    def _progress(self) -> Progress:
        state, step = self._state, self._training.step
        counts = steps_of_stages(state.stages, self._setup.data.train)[self._training.stage :]
        if (reader := state.stepper.reader) and reader.length:  # also known with a user's sampler
            counts[0] = most_steps(state.stage.settings, reader.length) or counts[0]
        if None in counts:
            return Progress(step, None, None)
        left = max(0, sum(filter(None, counts)) - state.stepper.counts.steps)
        step_seconds = (state.totals.train_seconds + state.totals.val_seconds) / step
        return Progress(step, step + left, round(left * step_seconds, 1))

    def _end_training(self) -> Interval:
        state, training, stepper = self._state, self._training, self._state.stepper
        metrics = stepper.train_metrics()
        is_ending = training.stopping or stepper.is_stage_over
        training.stopping = any(self._setup.replica.gather(is_ending))
        is_due = not state.totals.stage_epochs % state.stage.settings.validate_every
        return Interval(metrics, training.stopping or is_due)

    def _validate(self, interval: Interval) -> None:
        setup, stage = self._setup, self._state.stage
        modes, started = modes_of(setup.model), time.monotonic()
        # Batch norm statistics differ between ranks. Score with rank 0's, which are saved.
        setup.replica.share_buffers(setup.model)
        try:
            # Under `validate_steps` the epoch continues afterwards, with its own random numbers.
            with generators_kept(setup.replica.device):
                names = setup.metrics.adversarial_names
                scores = score(
                    setup, stage.task, stage.val_batches, names, self._interrupt_if_asked
                )
                self._take_scores(interval, scores, time.monotonic() - started)
        except _ValidationInterrupted:
            set_modes(setup.model, modes)
            self._stop()

    def _take_scores(self, interval: Interval, scores: Scores, seconds: float) -> None:
        """Add validation scores to the interval's metrics, and call the `on_epoch_end` hooks."""
        replica, state, training = self._setup.replica, self._state, self._training
        metrics, state.totals.classes = scores
        state.totals.val_seconds += seconds
        training.metrics = interval.metrics | metrics
        state.callbacks.call("on_epoch_end", training)
        numbers = {name: as_number(name, value) for name, value in training.metrics.items()}
        interval.metrics = training.metrics = replica.gather(numbers)[0]
        state.stage.callbacks.call("on_epoch_end", training)
        training.stopping = any(replica.gather(training.stopping))

    def _report(self, interval: Interval) -> None:
        """Add the interval to the history. If it was validated, log and report its metrics."""
        setup, state, metrics = self._setup, self._state, interval.metrics
        rate = state.stepper.counts.rate
        step = {"step": self._training.step} if self._has_step_column else {}
        row = {"epoch": state.epoch, **step, "lr": rate, **metrics}
        state.end_interval(row, metrics if interval.is_validated else None)
        if not interval.is_validated:
            return
        self._keep_if_best(metrics)
        scores = ", ".join(f"{name} {value:.5g}" for name, value in metrics.items())
        setup.log(f"{self._moment}: {scores}, lr {rate:.3g}")
        if self._training.stopping and not state.stepper.is_stage_over:
            setup.log(f"stopped early after {self._moment}")
        if self._sink:
            self._sink.report_epoch(
                {**metrics, "lr": rate, **step}, state.epoch, last=self._is_over
            )

    def _checkpoint(self, interval: Interval) -> None:
        """After an interval: pause at a rung, stop if asked to, or save if a checkpoint is due."""
        assignment, sink = self._job.assignment, self._sink
        pause_at = sink.pause_at if sink and assignment.asks_at_rungs else assignment.pause_at
        if interval.is_validated and self._state.epoch >= (pause_at or math.inf):
            self._save_and_wait("paused")
            self._state.exit_hooks.call("paused")
            self._setup.replica.gather(None)  # no rank exits until the checkpoint is stored
            raise Paused
        self._save_or_stop(is_due=self._is_checkpoint_due)

    @property
    def _is_checkpoint_due(self) -> bool:
        return time.monotonic() - self._save_time >= self._job.trainer.checkpoint_seconds

    def _agree(self, wants_checkpoint: bool) -> list[bool]:
        """Whether any rank was asked to stop, and whether any wants to save. An all-reduce."""
        flags = stop_signal.has_come(), wants_checkpoint
        return on_any_rank(*flags, world_size=self._setup.replica.processes, group=self._group)

    def _interrupt_if_asked(self) -> None:
        if self._agree(wants_checkpoint=False)[0]:
            raise _ValidationInterrupted

    def _keep_if_best(self, metrics: Row) -> None:
        state = self._state
        best = state.history[state.best_epoch - 1][self._goal.metric] if state.best_epoch else None
        if self._goal.improves(self._goal.value_in(metrics), best):
            state.best_epoch = len(state.history)
            self._saver.keep_best(state.copy_weights)

    @property
    def _keeps_earlier_weights(self) -> bool:
        is_earlier = 0 < self._state.best_epoch < len(self._state.history)
        return is_earlier and self._job.trainer.weights == "best"

    def _save_or_stop(self, *, is_due: bool) -> None:
        """Stop if any rank was asked to, or save if `is_due` on rank 0. All ranks must call it."""
        is_asked_to_stop, is_due = self._agree(is_due and self._sink is not None)
        if is_asked_to_stop:
            self._stop()
        if is_due:
            self._save()

    def _stop(self) -> NoReturn:
        self._save_and_wait("asked to stop; saved")
        raise Stopped

    def _save_and_wait(self, message: str) -> None:
        """Take the attempt's last checkpoint, and log `message` once the master has it."""
        is_saved = self._save()
        if self._sink:
            self._saver.wait()
            self._sink.finish_commits()
            if is_saved:
                self._setup.log(f"{message} after {self._moment}")

    def _meets_obstacle(self) -> bool:
        """Whether no checkpoint can be taken now. If so, pre-emption waits for an epoch's end."""
        obstacle = next(filter(None, self._setup.replica.gather(self._state.obstacle())), None)
        if obstacle and not self._has_met_obstacle:
            self._has_met_obstacle = True
            self._setup.log(f"no checkpoint is taken inside an epoch, as {obstacle}")
            self._listen(saves=False)
        return obstacle is not None

    def _save(self) -> bool:
        state = self._state
        if self._meets_obstacle():
            return False
        own_states, flaw = state.gather_own_states()
        if self._sink:
            self._saved_at = self._position._replace(flaw=flaw)
            self._saver.commit(
                self._saved_at, lambda: {**self._small_files(), CHECKPOINT: state.copy(own_states)}
            )
        self._save_time = time.monotonic()
        return True

    def _small_files(self) -> Files:
        return {**self._training.files, HISTORY: history_csv(self._state.history)}

    def _finish(self) -> dict[str, float]:
        setup, state, training = self._setup, self._state, self._training
        keeps_checkpoints = self._job.trainer.keep_checkpoints
        own_states, _ = state.gather_own_states()
        self._saver.wait()
        if self._sink and keeps_checkpoints:
            self._saver.write_last({CHECKPOINT: state.copy(own_states, is_finished=True)})
        kept = self._saver.best() if self._keeps_earlier_weights else state.copy_weights()
        setup.replica.gather(None)  # all ranks have read best.zip, which rank 0 may now remove
        not_metrics = ("epoch", "lr", *["step"] * self._has_step_column)
        performance = {k: value for k, value in kept.history[-1].items() if k not in not_metrics}
        if state.callbacks.hooks("on_end"):
            state.load_weights(kept)
            setup.model.eval()
            training.metrics = dict(performance)
            seed_all(derive_seed(self._job.seed, "end"), setup.replica.device)
            state.callbacks.call("on_end", training)
        if self._sink:
            stats = {
                "performance": performance,
                "epochs": state.epoch,
                "saved_epoch": len(kept.history),
                "steps": training.step,
                "processes": setup.replica.processes,
                "train_seconds": round(state.totals.train_seconds, 3),
                "val_seconds": round(state.totals.val_seconds, 3),
                "classes": kept.state["classes"],
            }
            unit = "step" if self._has_step_column else "epoch"
            setup.log(f"saving the weights of {unit} {kept.history[-1][unit]}")
            about = setup.model_files(state.totals.kind, state.stage.task.class_axis, stats)
            self._saver.write_last({**self._small_files(), **about})
            self._sink.save_model(kept.weights)
            self._saver.finish(keep_checkpoints=keeps_checkpoints)
        return performance
