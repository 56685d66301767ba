"""Error messages for a command that failed, or whose score or saved files were not found."""

from __future__ import annotations

import itertools
from pathlib import Path

from dasktrain import disk
from dasktrain.scripts.scores.metrics_file import MetricsFile
from dasktrain.scripts.scores.output import Output
from dasktrain.scripts.scores.reports import SOURCES, Reports
from dasktrain.scripts.scores.values import LineReader
from dasktrain.spec.work import CommandWork

_SHOWN_NAMES = 20
_SHOWN_LINES = 10


def failure(status: int, output: Output, *, has_resumed: bool) -> str:
    what = f"the command ended with exit status {status}"
    lines = output.ending()
    heading = f"{what}. Its output ends:" if lines else f"{what}, and printed nothing"
    text = "\n".join([heading, *lines])
    if has_resumed:  # on the last line, since summaries show only that
        text += (
            f"\nthe script failed as it resumed; correct command.resume: {(lines or [what])[-1]}"
        )
    return text


def missing_save(work: CommandWork, key: str, folder: Path) -> str:
    """The error message for a command that saved nothing at its `model` or `checkpoint` path."""
    names = (name for name, _ in disk.walk(folder) if not name.startswith(".dasktrain/"))
    made = ", ".join(sorted(itertools.islice(names, _SHOWN_NAMES))) or "no file"
    return f'the command saved no {key} at "{work.paths[key]}"; it made {made}'


def search(
    work: CommandWork, reports: Reports, source: MetricsFile | LineReader, output: Output
) -> str | None:
    """The error message for an objective that was never reported. Summaries show its last line."""
    sources, logger = reports.habits.sources, work.keys.get("logger")
    name = next((name for name in reports.objectives if name not in sources), None)
    if name is None:
        return None
    where, lines = "the output", output.ending(_SHOWN_LINES)
    advice = ", or give command.patterns"
    if isinstance(source, MetricsFile):
        where, lines, advice = work.paths["metrics_file"], list(source.last_lines), ""
        lack = f'{where} lacks a column or key "{name}"'
    elif logger not in (None, "output"):
        lack, advice = (
            f'no Python process logged "{name}" to {SOURCES[logger]}',
            " or command.logger",
        )
    elif pattern := work.keys.get("patterns", {}).get(name):
        lack = f"{where} lacks a number at the pattern '{pattern}'"
    elif name in source.ambiguous:
        lack = f'{where} lacks a line that gives "{name}" only once'
    else:
        lack = f'{where} lacks "{name}: NUMBER", "{name}=NUMBER" or a dict with that key'
        lack += "" if logger else ", and no logger got it"
    groups = []
    for each in dict.fromkeys(sources.values()):
        names = [name for name in sources if sources[name] == each][:_SHOWN_NAMES]
        groups.append(f"{', '.join(names)} (from {SOURCES[each]})")
    heading = f"{where} ends:" if lines else f"{where} is empty or missing"
    seen = "; ".join(groups) or "none"
    summary = f"{lack}. The metrics seen are: {seen}. Correct objectives{advice}"
    return "\n".join([heading, *(f"  | {line}" for line in lines), summary])
