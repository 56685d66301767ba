"""Finding the named numbers in one line of what a script prints."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from dasktrain.spec.command_line import flattened

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))|[\x00\x08]")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+"
_NUMBER = rf"[-+]?(?:(?:{_DIGITS})(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# In quotes, or as torch and NumPy print a scalar. A date, a time, a version or a
# progress bar's percentage is no number.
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
    r"""["']?\s*+[:=#]?\s*+["'\[(]?\s*+(?P<epoch>\d+(?:\.\d+)?)"""
    r"(?:\s*(?:/|of)\s*(?P<total>\d+))?",
    re.IGNORECASE,
)
_STEP = re.compile(
    r"""(?<![\w/.-])(?:global_step|step|iter|iteration)["']?\s*+[:=#]?\s*+(\d{1,15})\b""",
    re.IGNORECASE,
)
_CLOSING_TABLE = re.compile(r"\*{5} \w+ metrics \*{5}")
"""Hugging Face's `log_metrics` prints this, and then indented values with four decimals."""
_ANOTHER_RANK = re.compile(
    r"\[(?:rank|default)[ :=]*0*[1-9]\d*(?:/\d+)?\]|(?<![\w-])(?:global_)?rank[ :=]+0*[1-9]\d*\]?:",
    re.IGNORECASE,
)
_PROGRESS_BAR = re.compile(r"\d%\|[^|]*\||\d(?:it/s|s/it)\b")


@dataclass
class Values:
    metrics: dict[str, float] = field(default_factory=dict)
    epoch: float | None = None
    is_last: bool = False
    """The line says that its epoch is the last, as in "epoch 9/9"."""
    step: float | None = None


def plain(line: str) -> str:
    """The line without its colours and its moves of the cursor."""
    return _ESCAPES.sub("", line)


def is_progress_bar(line: str) -> bool:
    return bool(_PROGRESS_BAR.search(line))


def number_in(value: Any) -> float | None:
    """A number, or the number with which a text begins."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    found = re.match(_VALUE, str(value).strip(), re.IGNORECASE)
    return _as_number(found["value"]) if found else None


def _as_number(text: str) -> float:
    text = text.replace(",", "")
    return int(text) if re.fullmatch(r"[-+]?\d{1,15}", text) else float(text)


def values_of_row(row: Mapping[Any, Any], objectives: Collection[str]) -> Values:
    """A nested value goes by its own key if no other has that key, and else by its dotted path."""
    numbers = {path: number_in(value) for path, value in flattened(row)}
    keys = {path: _own_key(path, row) for path in numbers}
    uses = Counter(keys.values())
    metrics = {
        path if path in objectives or uses[keys[path]] > 1 else keys[path]: number
        for path, number in numbers.items()
        if number is not None
    }
    epochs = [metrics.pop(name) for name in list(metrics) if name.lower() == "epoch"]
    return Values(metrics, epochs[0] if epochs else None, step=metrics.get("step"))


def _own_key(path: str, row: Mapping[Any, Any]) -> str:
    return path if path in row else path.rpartition(".")[2]


def _joined(summary: str | None, split: str | None, word: str) -> str:
    """Keeps "val loss" apart from "train loss", and "best val_loss" from a new score."""
    if re.match(rf"(?:{_SPLIT})[_/.]", word, re.IGNORECASE):
        split = None
    return "_".join([*(each.lower() for each in (summary, split) if each), word])


class LineReader:
    def __init__(self, objectives: Collection[str], patterns: Mapping[str, str]) -> None:
        self._objectives = objectives
        self._patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self.reads_usual_forms = not (patterns and set(objectives) <= patterns.keys())
        self._is_in_table = False
        self._scores: dict[str, float] = {}
        self.ambiguous: set[str] = set()
        """The objectives that one line has given with several values, none of which is read."""
        # An objective is found even if its name is no single word.
        known = "".join(
            f"{re.escape(name)}|" for name in objectives if not re.fullmatch(_NAME, name)
        )
        self._usual = re.compile(
            rf"(?<![\w/.@-])(?:-*+(?P<name>{known}{_QUALIFIERS}(?P<word>{_NAME})))"
            rf"""["']?(?P<sign>\s*+[:=]\s*+){_VALUE}""",
            re.IGNORECASE,
        )

    def read(self, line: str) -> Values:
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
        self._drop_rounded_copies(line, values.metrics)
        return values

    def _drop_rounded_copies(self, line: str, metrics: dict[str, float]) -> None:
        self._is_in_table &= line.startswith(" ")
        for name in metrics.keys() & self._objectives:
            logged = self._scores.get(name, math.nan)  # with four digits in all
            is_copy = math.isclose(metrics[name], logged, rel_tol=6e-4, abs_tol=6e-5)
            if self._is_in_table and is_copy:
                del metrics[name]
            else:
                self._scores[name] = metrics[name]
        self._is_in_table |= bool(_CLOSING_TABLE.search(line))

    def _usual_forms(self, line: str) -> dict[str, float]:
        texts: dict[str, set[str]] = {}
        for found in self._usual.finditer(line):
            name = found["name"]
            if found["word"] and name not in self._objectives:
                name = _joined(found["summary"], found["split"], found["word"])
            is_a_place = found["sign"] == ":" and found["value"].isdigit()  # cuda:0, train.py:12
            is_a_place &= line[found.start("sign") - 1] not in "\"'"
            is_epoch = re.split("[ /]", found["name"].lower())[-1] == "epoch"
            if name in self._objectives or not (is_a_place or is_epoch):
                texts.setdefault(name, set()).add(found["value"])
        self.ambiguous |= {name for name in self._objectives if len(texts.get(name, ())) > 1}
        return {name: _as_number(*each) for name, each in texts.items() if len(each) == 1}

    def _nested(self, line: str) -> dict[str, float] | None:
        if line.count("{") < 2:
            return None
        text = line[line.index("{") : line.rfind("}") + 1]
        for parse in (json.loads, ast.literal_eval):
            with (
                contextlib.suppress(
                    ValueError, SyntaxError, TypeError, RecursionError, MemoryError
                ),
                warnings.catch_warnings(action="ignore"),
            ):
                if isinstance(row := parse(text), dict):
                    return values_of_row(row, self._objectives).metrics
        return None
