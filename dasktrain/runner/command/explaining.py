"""Telling the user what was looked for in a command's output and files, and what was there."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path

from dasktrain import disk
from dasktrain.runner.command.metrics_file import MetricsFile
from dasktrain.runner.command.output import Output
from dasktrain.runner.command.reports import Reports
from dasktrain.runner.command.values import LineReader
from dasktrain.spec.work import CommandWork

_SHOWN_NAMES = 20
_SHOWN_LINES = 10


def failure(status: int, output: Output) -> str:
    if not (lines := output.ending()):
        return f"the command ended with exit status {status}, and printed nothing"
    return "\n".join([f"the command ended with exit status {status}. Its output ends:", *lines])


def missing_model(work: CommandWork, folder: Path) -> str:
    names = (name for name, _ in disk.walk(folder) if not name.startswith(".dasktrain/"))
    made = ", ".join(sorted(itertools.islice(names, _SHOWN_NAMES))) or "no file"
    return f'the command saved no model at "{work.paths["model"]}"; it made {made}'


def search(
    work: CommandWork,
    objectives: Collection[str],
    reports: Reports,
    source: MetricsFile | LineReader,
    output: Output,
) -> str | None:
    """For an objective that never came. The last line says all, since summaries show only that."""
    name = next((name for name in objectives if name not in reports.latest), None)
    if name is None:
        return None
    where, lines = "the output", output.ending(_SHOWN_LINES)
    if isinstance(source, MetricsFile):
        where, lines = work.paths["metrics_file"], list(source.last_lines)
        sought = f'a column or key "{name}"'
    elif pattern := work.keys.get("patterns", {}).get(name):
        sought = f"a number at the pattern '{pattern}'"
    elif name in source.ambiguous:
        sought = f'a line that gives "{name}" only once'
    else:
        sought = f'"{name}: NUMBER", "{name}=NUMBER" or a dict with that key'
    seen = ", ".join(itertools.islice(reports.latest, _SHOWN_NAMES)) or "none"
    advice = "" if isinstance(source, MetricsFile) else ", or give command.patterns"
    return "\n".join(
        [
            f"{where} ends:" if lines else f"{where} is empty or missing",
            *(f"  | {line}" for line in lines),
            f"{where} lacks {sought}. The metrics seen are: {seen}. Correct objectives{advice}",
        ]
    )


def readings(reports: Reports) -> str:
    epochs = [epoch for _, epoch in reports.times[1:]]
    shown = ", ".join(map(str, epochs if len(epochs) < 6 else [*epochs[:3], "...", epochs[-1]]))
    made = f"reported epochs {shown}" if epochs else "made no report"
    return f"{made}; the last values read are {_pairs(reports.latest)}"


def _pairs(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name}={value:.6g}" for name, value in values.items()) or "none"
