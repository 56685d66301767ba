"""The live terminal display: a progress bar per step, with its best and its running trials."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from dasktrain.cli.step_progress import StepProgress
from dasktrain.cli.summary import count_done, duration, pairs, running_trials, time_left
from dasktrain.cli.terminal import encodable, printable, silence

_BAR_WIDTH = 20
_NAME_WIDTH = 20
_MAX_RUNNING_ROWS = 16


class LiveDisplay:
    """Draws the steps' progress in place on a terminal.

    A thread does the writing, because a terminal can stall (Ctrl-S, a dead ssh) and the master must
    not. All text is given to Rich as `Text`, which is never read as markup.
    """

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, force_terminal=True, force_interactive=True)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="terminal")
        self._writes: list[Future[None]] = []
        self._drawn: list[Text] = []
        self._closed = False
        self._write(self._live.start)
        # Rich hides the cursor, which would stay hidden if this process were killed.
        self._write(self._console.show_cursor)

    def say(self, text: str) -> None:
        line = Text(encodable(printable(text), sys.stdout))
        self._write(functools.partial(self._console.print, line, soft_wrap=True))

    def draw(self, steps: Sequence[StepProgress]) -> None:
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()
        if self._writes:
            return
        lines = list(self._lines(steps))
        if lines != self._drawn:
            self._drawn = lines
            self._write(functools.partial(self._live.update, Group(*lines), refresh=True))

    def clear(self) -> None:
        self._write(self._live.stop)
        self._writer.shutdown()
        for write in self._writes:
            write.result()

    def _write(self, work: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                if not self._closed:
                    work()
            except OSError:
                self._closed = True
                silence(sys.stdout)

        self._writes.append(self._writer.submit(guarded))

    def _lines(self, steps: Sequence[StepProgress]) -> Iterator[Text]:
        height = self._console.height
        if 2 * len(steps) + 4 > height:
            steps = [step for step in steps if step.status == "running"]
        width = min(max((cell_len(step.plan.name) for step in steps), default=0), _NAME_WIDTH)
        busy_steps = sum(bool(step.running) for step in steps) or 1
        rows_per_step = max(1, min(height - 2 * len(steps) - 2, _MAX_RUNNING_ROWS) // busy_steps)
        for step in steps:
            yield self._heading(step, width)
            if step.best:
                scores = step.best.text(step.plan.objectives)
                first, *others = step.best.trials
                name = (first.plan.unit or "setting") if others else f"#{first.number}"
                line = _line(f"  best {name}  {scores}  ")
                yield line.append_text(_line(pairs(first.plan.hps), "dim"))
            yield from (_line(f"  {row}") for row in running_trials(step, rows_per_step))

    def _heading(self, step: StepProgress, width: int) -> Text:
        line = _line("").append_text(_line(step.plan.name, "bold"))
        line.truncate(width, pad=True)
        if step.status == "unstarted":
            return line.append("  unstarted", "dim")
        full, empty = "#-" if self._console.options.ascii_only else "━─"
        filled = int(step.fraction * _BAR_WIDTH)
        line.append(f"  {full * filled}", "green" if step.status == "finished" else "cyan")
        line.append(empty * (_BAR_WIDTH - filled), "dim").append(f"  {count_done(step)}")
        if step.failed:
            line.append(f"  {step.failed} failed", "red")
        if step.status == "running":
            return line.append(f"  {time_left(step)}")
        return line.append(f"  {step.status}, {duration(step.spent)}")


def _line(text: str, style: str = "") -> Text:
    flat = encodable(printable(text), sys.stdout).replace("\n", " ").replace("\t", " ")
    can_elide = encodable("…", sys.stdout) == "…"
    return Text(flat, style, no_wrap=True, overflow="ellipsis" if can_elide else "crop")
