"""`notify`: deciding when to tell the user of a run, and what. `views/notification.py` delivers."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Literal

from dasktrain.core.cause import cause
from dasktrain.core.state import events
from dasktrain.errors import Interrupted
from dasktrain.master.recorder import Recorder
from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.schema.command_line import fill, words_of
from dasktrain.store.lock import LockLost
from dasktrain.store.node_list import NodeList

Kind = Literal["finished", "failed", "trials_failing", "stalled", "waiting"]

_SENDER = (sys.executable, "-P", "-m", "dasktrain.views.notification")
_TICK_SECONDS = 1.0
_WAITING_TICKS = 600
_EPISODE_SECONDS = 3600.0
"""A condition is told again only after it has been absent for this long."""
_FAILURES, _LAST_TRIALS = 3, 5
_SECONDS_AT_THE_END = 5.0
"""How long the master's exit waits for a command, as a job's end would kill what is left of it."""
_MAX_CHARACTERS = 1500


def _words(pipeline: PipelineSpec) -> list[str]:
    return [] if pipeline.notify is None else [fill(w, {}) for w in words_of(pipeline.notify)]


def _environment(pipeline: PipelineSpec) -> dict[str, str]:
    """The command's variables. As for a trial's command, `python` is dasktrain's own."""
    variables = {**os.environ, **pipeline.env}
    folders = [os.path.dirname(sys.executable), *os.get_exec_path(variables)]
    return variables | {"PATH": os.pathsep.join(folders)}


def notify_warnings(pipeline: PipelineSpec, project: str) -> Iterator[str]:
    """Say now that the command or its script is missing, and not only when the run has failed."""
    words, remedy = _words(pipeline), "so nothing would be sent"
    for word in words[:1]:
        program = os.path.join(project, word) if "/" in word else word
        if not shutil.which(program, path=_environment(pipeline)["PATH"]):
            yield f'notify: there is no executable "{word}", {remedy}'
    for word in words[1:2]:
        if word.endswith((".py", ".sh")) and not os.path.exists(os.path.join(project, word)):
            yield f'notify: the project has no file "{word}", {remedy}'


class Notifier:
    def __init__(self, recorder: Recorder, clock: Callable[[], float] = time.monotonic) -> None:
        self._recorder, self._run, self._clock = recorder, recorder.run, clock
        self._last_seen: dict[tuple[Kind, str], float] = {}
        self._has_failed: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_LAST_TRIALS))
        self._senders: list[subprocess.Popen[bytes]] = []

    def tell_once(self, kind: Kind, subject: str, message: str) -> None:
        """Tell of a condition, unless it continues an episode that has been told."""
        if self._words:
            last, now = self._last_seen.get((kind, subject), -math.inf), self._clock()
            self._last_seen[kind, subject] = now
            if now - last >= _EPISODE_SECONDS:
                self._tell(kind, message)

    def note_trial(self, name: str, ending: events.TrialEnded) -> None:
        """Tell of failed trials if they are many, or if their step will fail when the rest end."""
        recent, keys = self._has_failed[name], self._run.inputs.plans[name].step
        recent.append(ending.status == "error")
        if not recent[-1]:
            return
        failure = f"#{ending.number} failed: {cause(ending.message)}"
        is_fatal = keys.type != "search" and not keys.allow_failures
        if is_fatal and self._run.steps[name].in_progress:
            sequel = "will fail once its other trials have ended"
            self.tell_once("trials_failing", name, f"{name} {sequel}; {failure}")
        elif not is_fatal and sum(recent) >= _FAILURES:
            count = f"{sum(recent)} of the last {len(recent)} trials have failed"
            self.tell_once("trials_failing", name, f"{name}: {count}; {failure}")

    async def watch(self, shortages: Callable[[], Mapping[str, str | None]]) -> None:
        """Tell of a run that has open steps and no running trial. `shortages` has those steps."""
        ticks, checked = 0, list[str]()
        while True:
            if (words := self._words) != checked:  # also after `dasktrain set`
                checked, inputs = words, self._run.inputs
                for warning in notify_warnings(inputs.pipeline, inputs.stored.project):
                    self._recorder.say_once(warning)
            steps = shortages()
            is_waiting = steps and not any(self._run.steps[name].running for name in steps)
            ticks = ticks + 1 if is_waiting else 0
            if ticks >= _WAITING_TICKS and words:
                self.tell_once("waiting", "", self._describe_wait(steps, ticks * _TICK_SECONDS))
            await asyncio.sleep(_TICK_SECONDS)

    @contextlib.asynccontextmanager
    async def telling_the_end(self) -> AsyncIterator[None]:
        """Tell how the master's work ends, unless it is stopped or another master takes over."""
        failure, earlier = None, self._run.master
        try:
            yield
        except (Interrupted, LockLost):
            raise
        except Exception as error:
            failure = str(error) or repr(error)
            raise
        finally:
            status = None if self._run.master is earlier else self._run.status
            if failure or status == "error":
                self._tell("failed", failure or str(self._run.message))
            elif status == "finished":
                self._tell("finished", self._describe_results())
            deadline = time.monotonic() + _SECONDS_AT_THE_END
            while self._is_sending() and time.monotonic() < deadline:
                await asyncio.sleep(0.02)

    def _describe_wait(self, shortages: Mapping[str, str | None], seconds: float) -> str:
        lines = [f"no trial has run for {seconds / 60:.0f} min"]
        lines += [f"{name}: {text or 'waiting for a slot'}" for name, text in shortages.items()]
        nodes = NodeList.read(self._recorder.folder).nodes
        return "\n".join(lines + [f"{node.name}: {note}" for node in nodes for note in node.notes])

    def _describe_results(self) -> str:
        lines = ["all steps have finished"]
        for name, plan in self._run.inputs.plans.items():
            for best in self._run.kept(name)[:1] if plan.objectives else ():
                scores = (f"{metric}={best.performance[metric]:.4g}" for metric in plan.objectives)
                lines.append(f"{name}: best {best.label}, {', '.join(scores)}")
            if message := self._run.steps[name].message:
                lines.append(f"{name}: {message}")
        return "\n".join(lines)

    @property
    def _words(self) -> list[str]:
        inputs = self._run.inputs
        return [] if inputs.stored.smoke else _words(inputs.pipeline)

    def _is_sending(self) -> bool:
        self._senders = [sender for sender in self._senders if sender.poll() is None]
        return bool(self._senders)

    def _tell(self, kind: Kind, text: str) -> None:
        if not (words := self._words):
            return
        recorder, inputs = self._recorder, self._run.inputs
        text = recorder.mask.text(f"{text}\n({recorder.folder.root} on {socket.gethostname()})")
        if len(text) > _MAX_CHARACTERS:  # a traceback has its cause at the end
            text = f"{text[: _MAX_CHARACTERS // 3]}\n...\n{text[-_MAX_CHARACTERS * 2 // 3 :]}"
        job = {
            "words": words,
            "folder": inputs.stored.project,
            "secrets": inputs.pipeline.secrets,
            "notification": {"event": kind, "run": inputs.pipeline.name, "message": text},
        }
        try:
            # The sender gets its own session, so that it outlives the master and its terminal.
            sender = subprocess.Popen(
                _SENDER,
                env=_environment(inputs.pipeline),
                stdin=subprocess.PIPE,
                stdout=recorder.log_file,
                stderr=recorder.log_file,
                start_new_session=True,
            )
            self._senders.append(sender)
            assert sender.stdin is not None
            with sender.stdin:
                sender.stdin.write(json.dumps(job).encode())
        except OSError as error:
            recorder.log(f"notify: {kind} was not sent: {error}")
