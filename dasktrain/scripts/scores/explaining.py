"""Telling the user what was looked for in a command's output and files, and what was there."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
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
    text = (
        "\n".join([f"{what}. Its output ends:", *lines])
        if lines
        else f"{what}, and printed nothing"
    )
    if has_resumed:  # on the last line, since summaries show only that
        text += (
            f"\nthe script failed as it resumed; correct command.resume: {(lines or [what])[-1]}"
        )
    return text


def missing_model(work: CommandWork, folder: Path) -> str:
    return f'the command saved no model at "{work.paths["model"]}"; {_made(folder)}'


def missing_checkpoint(work: CommandWork, folder: Path) -> str:
    return f'the command saved no checkpoint at "{work.paths["checkpoint"]}"; {_made(folder)}'


def _made(folder: Path) -> str:
    names = (name for name, _ in disk.walk(folder) if not name.startswith(".dasktrain/"))
    return "it made " + (", ".join(sorted(itertools.islice(names, _SHOWN_NAMES))) or "no file")


def doubt(cause: str, *, is_best: bool) -> str:
    advice = (
        "remove score: best" if is_best else "set score: best, last or {mean_of_last: N}, as fits"
    )
    return (
        f"no model can be kept, as {cause}. Have the script print and flush the score of each "
        f"model that it saves, or {advice}"
    )


def search(
    work: CommandWork,
    objectives: Collection[str],
    reports: Reports,
    source: MetricsFile | LineReader,
    output: Output,
) -> str | None:
    """For an objective that never came. The last line says all, since summaries show only that."""
    sources, logger = reports.habits.sources, work.keys.get("logger")
    name = next((name for name in objectives if name not in sources), None)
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
    return "\n".join(
        [
            f"{where} ends:" if lines else f"{where} is empty or missing",
            *(f"  | {line}" for line in lines),
            f"{lack}. The metrics seen are: {_by_source(sources)}. Correct objectives{advice}",
        ]
    )


def _by_source(sources: Mapping[str, str]) -> str:
    groups = []
    for source in dict.fromkeys(sources.values()):
        names = [name for name in sources if sources[name] == source][:_SHOWN_NAMES]
        groups.append(f"{', '.join(names)} (from {SOURCES[source]})")
    return "; ".join(groups) or "none"


def readings(reports: Reports, matches: Mapping[str, str], resumed_at: int | None) -> str:
    """What `--smoke` says of a trial."""
    epochs = [score.epoch for score in reports.scores]
    shown = ", ".join(map(str, epochs if len(epochs) < 6 else [*epochs[:3], "...", epochs[-1]]))
    last = (reports.scores[-1].metrics if epochs else {}) | reports.later
    source = reports.habits.source
    parts = [
        f"reported epochs {shown}" if epochs else "made no report",
        f"the last values read are {_pairs(last)}",
        source and f"its scores come from {SOURCES[source]}",
        *(f"{key} matched {name}" for key, name in matches.items()),
        resumed_at is not None and f"it was stopped and resumed at epoch {resumed_at}",
    ]
    return "; ".join(part for part in parts if part)


def _pairs(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name}={value:.6g}" for name, value in values.items()) or "none"
