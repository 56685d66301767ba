"""Finding the named numbers in one line of what a script prints."""

from __future__ import annotations

import ast
import contextlib
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from dasktrain.spec.schema.command_line import flattened

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = rf"[-+]?(?:(?:{_DIGITS})(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# A value may be in quotes, or printed as a torch or NumPy scalar. A date, a time, a version or a
# progress bar's percentage does not match.
_VALUE = (
    rf"""["']?(?:[\w.]{{1,20}}\(\[?)?(?P<value>(?>{_NUMBER}))"""
    r"(?:m?s\b)?(?!\w|[-.:]\d|%\|)"
)
_NAME = r"[^\W\d][\w/.@-]{0,99}+"
_SPLIT = "train|training|val|valid|validation|dev|eval|test"
_SUMMARY = "best|min|max|lowest|highest|prev|previous|ema"
_QUALIFIERS = rf"(?:(?P<summary>{_SUMMARY}):? )?(?:(?P<split>{_SPLIT}) )?"
_EPOCH = re.compile(
    rf"(?<![\w/.-])(?<!\bper )(?<!\bbest )(?:(?:{_SPLIT}|trainer)/)?epoch"
    r"""["']?\s*+[:=#]?\s*+["'\[(]?\s*+(?P<epoch>\d+(?:\.\d+)?)(?!\w)"""
    r"(?:\s*(?:/|of)\s*(?P<total>\d+))?",
    re.IGNORECASE,
)
_STEP = re.compile(
    r"""(?<![\w/.-])(?:global_step|step|iter|iteration)["']?\s*+[:=#]?\s*+(\d{1,15})\b""",
    re.IGNORECASE,
)
_WARNING = re.compile(r"^(?:\[\w+\]:)?\[?[WE]\d{4} |Warning: |\bWARN(?:ING)?\b")
"""Matches a warning from Python, from a logger, or from torch's compiled code."""
_NOUNS = re.compile(r"`|(?: [A-Za-z]+)+\.?\s*\Z")
"""Matches the prose after a count, as in "using: 0 TPU cores" or "`epochs=4` reached"."""
_CLOCK_WORDS = {"am", "pm", "mon", "tue", "wed", "thu", "fri", "sat", "sun"}
_ANOTHER_RANK = re.compile(
    r"\[(?:rank|default)[ :=]*0*[1-9]\d*(?:/\d+)?\]|(?<![\w-])(?:global_)?rank[ :=]+0*[1-9]\d*\]?:",
    re.IGNORECASE,
)
_PROGRESS_BAR = re.compile(r"\d%\|[^|]*\||\d(?:it/s|s/it)\b")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


@dataclass
class Values:
    metrics: dict[str, float] = field(default_factory=dict)
    epoch: float | None = None
    is_last: bool = False
    """True if the line says that its epoch is the last, as in "epoch 9/9"."""
    step: float | None = None
    source: str = "output"
    text: str = ""
    """The text of the printed line, if it contains the first objective."""
    wording: str = ""
    """The words before the first objective in the line, which identify the print statement."""
    is_bar: bool = False
    """True for a progress bar, which shows a score long after it was computed."""
    may_change: bool = False
    loop: int | None = None
    """The counter of the script's outermost loop."""
    phase: int | None = None
    """The training phase (`Scored.phase`) in which a progress bar first showed this score."""


def number_in(value: Any) -> float | None:
    """A number, or the number with which a text begins."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    found = re.match(_VALUE, str(value).strip(), re.IGNORECASE)
    return _as_number(found["value"]) if found else None


def _as_number(text: str) -> float:
    text = text.replace(",", "")
    return int(text) if re.fullmatch(r"[-+]?\d{1,15}", text) else float(text)


def values_of_row(
    row: Mapping[Any, Any], objectives: Collection[str], source: str = "output"
) -> Values:
    """The metrics in a row. A nested value is named by its key if unique, else by its path."""
    numbers = {path: number_in(value) for path, value in flattened(row)}
    keys = {path: path if path in row else path.rpartition(".")[2] for path in numbers}
    uses = Counter(keys.values())
    metrics = {
        path if path in objectives or uses[keys[path]] > 1 else keys[path]: number
        for path, number in numbers.items()
        if number is not None
    }
    epochs = [metrics.pop(name) for name in list(metrics) if name.lower() == "epoch"]
    return Values(metrics, epochs[0] if epochs else None, step=metrics.get("step"), source=source)


def values_of_log(message: Mapping[str, Any]) -> Values:
    """The values in a message from the hook on a logger's method."""
    metrics = dict(message["metrics"])
    epoch, step = metrics.pop("epoch", None), message["step"]
    step = metrics.get("global_step", metrics.get("step")) if step is None else step
    return Values(metrics, epoch, step=step, source=message["source"], loop=message["loop"])


class LineReader:
    def __init__(self, objectives: Collection[str], patterns: Mapping[str, str]) -> None:
        self._objectives = objectives
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self.reads_usual_forms = not (patterns and set(objectives) <= patterns.keys())
        self._first = next(iter(objectives), "")
        self.ambiguous: set[str] = set()
        """The objectives that were skipped because a single line had several values for them."""
        # An objective is found even if its name is no single word.
        known = "".join(
            f"{re.escape(name)}|" for name in objectives if not re.fullmatch(_NAME, name)
        )
        self._usual = re.compile(
            rf"(?<![\w/.@-])(?:-*+(?P<name>{known}{_QUALIFIERS}(?P<word>{_NAME})))"
            rf"""["']?(?P<sign>\s*+[:=]\s*+){_VALUE}""",
            re.IGNORECASE,
        )

    @property
    def hint(self) -> str:
        """A regular expression that is found in all lines that give the first objective."""
        if pattern := self._patterns.get(self._first):
            return pattern.pattern
        words = re.findall(r"[^\W_]+", self._first) or ["epoch"]
        return "(?i)^" + "".join(f"(?=.*{re.escape(word)})" for word in words)

    def read(self, line: str, *, is_redrawn: bool = False) -> Values:
        if _ANOTHER_RANK.search(line):
            return Values()
        values = Values()
        if self.reads_usual_forms:
            values.metrics = self._nested(line) or self._usual_forms(line)
        if found := _EPOCH.search(line):
            values.epoch = float(found["epoch"])
            values.is_last = values.epoch == float(found["total"] or -1)
        if found := _STEP.search(line):
            values.step = int(found[1])
        for name, pattern in self._patterns.items():
            values.metrics.pop(name, None)
            for text in pattern.findall(line):
                if (number := number_in(text)) is not None:
                    values.metrics[name] = number
        if "epoch" in self._patterns:
            values.epoch = values.metrics.pop("epoch", None)
        values.is_bar = is_redrawn or bool(_PROGRESS_BAR.search(line))
        values.may_change = is_redrawn or (values.is_bar and values.epoch is not None)
        if self._first in values.metrics:
            values.text, values.wording = line[:300].strip(), self._wording(line)
        elif _WARNING.search(line):
            return Values()
        return values

    def _wording(self, line: str) -> str:
        if self._first in self._patterns or "{" in line:  # a dict's keys may come and go
            return "fields"
        places = (found for found in self._usual.finditer(line) if self._name(found) == self._first)
        before = line[: next((found.start() for found in places), 0)]
        words = re.findall(r"(?<![\w.])[^\W\d]{2,}", before.lower())
        return " ".join(word for word in words if word not in {*_CLOCK_WORDS, "nan", "inf"})

    def _name(self, found: re.Match[str]) -> str:
        """A metric's name with its qualifiers, so "val loss" differs from "train loss"."""
        summary, split, word = found.group("summary", "split", "word")
        if not word or found["name"] in self._objectives:
            return found["name"]
        if re.match(rf"(?:{_SPLIT})[_/.]", word, re.IGNORECASE):
            split = None
        return "_".join([*(each.lower() for each in (summary, split) if each), word])

    def _usual_forms(self, line: str) -> dict[str, float]:
        texts: dict[str, set[str]] = {}
        for found in self._usual.finditer(line):
            name = self._name(found)
            is_a_place = found["sign"] == ":" and found["value"].isdigit()  # cuda:0, train.py:12
            is_a_place &= line[found.start("sign") - 1] not in "\"'"
            is_epoch = re.split("[ /]", found["name"].lower())[-1] == "epoch"
            is_prose = found["value"].isdigit() and _NOUNS.match(line, found.end())
            if name in self._objectives or not (is_a_place or is_epoch or is_prose):
                texts.setdefault(name, set()).add(found["value"])
        self.ambiguous |= {name for name in self._objectives if len(texts.get(name, ())) > 1}
        return {name: _as_number(*each) for name, each in texts.items() if len(each) == 1}

    def _nested(self, line: str) -> dict[str, float] | None:
        if line.count("{") < 2:
            return None
        text = line[line.index("{") : line.rfind("}") + 1]
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
                if isinstance(row := parse(text), dict):
                    return values_of_row(row, self._objectives).metrics
        return None
