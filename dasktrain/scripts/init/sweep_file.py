"""Translating a W&B sweep file into a pipeline. What has no equivalent is refused by name."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dasktrain.scripts.init.facts import ScriptFacts, facts_of
from dasktrain.spec.document import Document
from dasktrain.spec.load.yaml_file import read_file
from dasktrain.spec.plain import value_key
from dasktrain.spec.schema.command_line import as_literal, as_text, placeholders_in
from dasktrain.spec.schema.settings import KeyPath, explain, suggest
from dasktrain.spec.schema.space import Domain

_KEYS = (
    *("program", "command", "method", "metric", "parameters", "early_terminate", "run_cap"),
    *("name", "description", "project", "entity"),
)
_SAMPLERS = {"grid": "grid", "random": "random", "bayes": "gp"}
_GOALS = {"minimize": "min", "maximize": "max"}
_DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
_STYLES = {
    "${args}": ("values", "--{}="),
    "${args_no_boolean_flags}": ("flags", "--{}="),
    "${args_no_equals}": ("none", "--{} "),
    "${args_no_hyphens}": ("hydra", "{}="),
    "${args_append_hydra}": ("hydra", "+{}="),
    "${args_override_hydra}": ("hydra", "++{}="),
}
"""For each W&B command macro: its `command.args` style, and the prefix of each argument's value."""
_RANGES = (
    *("uniform", "int_uniform", "q_uniform", "log_uniform", "log_uniform_values"),
    *("inv_log_uniform", "inv_log_uniform_values", "q_log_uniform", "q_log_uniform_values"),
)
_TRIALS = 20


class _Untranslatable(Exception):
    def __init__(self, path: KeyPath, problem: str) -> None:
        self.path, self.problem = path, problem


def pipeline_text_of(file: Path, project: Path) -> str:
    """The pipeline for a sweep file. Raises `InputError` that lists what cannot be translated."""
    document = read_file(file)
    if not isinstance(document.data, dict) or "parameters" not in document.data:
        keys = ", ".join(document.data) if isinstance(document.data, dict) else ""
        raise document.error(
            (), f"is no W&B sweep: it lacks parameters, and has {keys or 'no keys'}"
        )
    sweep = _Sweep(document, file, project)
    lines = list(sweep.lines())
    if sweep.problems:
        raise document.errors(sweep.problems)
    return "\n".join(lines) + "\n"


class _Sweep:
    def __init__(self, document: Document, file: Path, project: Path) -> None:
        self._data: dict[str, Any] = document.data
        self._file, self._project = file, project
        self.problems: list[tuple[KeyPath, str]] = []
        self._domains: dict[str, dict[str, Any]] = {}
        for (*above, last), word in document.bare_switches.items():  # W&B reads YAML 1.1
            if above[:1] == ["parameters"] and {"value", "values"} & {*above, last}:
                container: Any = self._data
                for part in above:
                    container = container[part]
                container[last] = word.lower() in ("yes", "on")

    def lines(self) -> Iterator[str]:
        self._read_parameters(self._data["parameters"], ("parameters",), "")
        for key in self._data.keys() - _KEYS:
            self._lacks_equivalent((key,), self._data[key], suggest(key, _KEYS))
        yield f"# Translated from the W&B sweep {json.dumps(self._file.name, ensure_ascii=False)}."
        names = (key for key in ("project", "entity") if self._data.get(key))
        if env := {f"WANDB_{key.upper()}": str(self._data[key]) for key in names}:
            yield f"env: {_flow(env)}"
        yield from ("steps:", "  - name: sweep", "    type: search")
        for part in (self._command, self._space, self._metric, self._method, self._pruner):
            try:
                yield from (f"    {line}" for line in part())
            except _Untranslatable as error:
                self.problems.append((error.path, error.problem))

    def _lacks_equivalent(self, path: KeyPath, value: Any, way: str) -> None:
        self.problems.append((path, f"{_flow(value):.80} has no equivalent; remove it, or {way}"))

    def _section(self, key: str, known: tuple[str, ...]) -> Mapping[str, Any]:
        section = self._data.get(key)
        if not isinstance(section, dict):
            raise _Untranslatable(
                (key,), f"must be a mapping with {known[0]}, not {_flow(section)}"
            )
        for name in section.keys() - known:
            self._lacks_equivalent((key, name), section[name], suggest(name, known))
        return section

    def _read_parameters(self, parameters: Any, path: KeyPath, above: str) -> None:
        if not isinstance(parameters, dict) or not parameters:
            self.problems.append((path, f"must be a mapping of names, not {_flow(parameters)}"))
            return
        for name, spec in parameters.items():
            if isinstance(spec, dict) and spec.keys() == {"parameters"}:
                below = (*path, name, "parameters")
                self._read_parameters(spec["parameters"], below, f"{above}{name}.")
                continue
            try:
                self._domains[above + name] = _domain(spec, self._data.get("method") == "grid")
            except _Untranslatable as error:
                self.problems.append(((*path, name, *error.path), error.problem))

    def _program(self) -> str:
        program = self._data.get("program")
        if not isinstance(program, str):
            raise _Untranslatable(("program",), f"must name the script, not {_flow(program)}")
        beside = self._file.parent / program
        if not (self._project / program).exists() and beside.exists():
            return str(beside.relative_to(self._project))
        return program

    def _command(self) -> Iterator[str]:
        written = self._data.get("command") or list(_DEFAULT_COMMAND)
        if not isinstance(written, list):
            raise _Untranslatable(("command",), f"must be a list of words, not {_flow(written)}")
        words: list[str] = []
        macro = None
        for at, word in enumerate(map(as_text, written)):
            if word in _STYLES and macro is None:
                macro = word
                words.append(word)
            elif word == "${program}":
                words.append(as_literal(self._program()))
            elif word in ("${env}", "${interpreter}"):
                words.append("env" if word == "${env}" else "python")
            elif re.fullmatch(r"\$\{\w+\}", word) or "${envvar:" in word:
                way = (
                    "write its value" if "envvar:" in word else f"use one of: {', '.join(_STYLES)}"
                )
                self._lacks_equivalent(("command", at), word, way)
            else:
                words.append(as_literal(word))
        if words[:1] == ["env"] and not re.match(r"-|\w+=", "".join(words[1:2])):
            del words[0]
        style = "wandb" if macro is None or self._needs_wandb(words) else _STYLES[macro][0]
        if macro:
            at = words.index(macro)
            words[at : at + 1] = [] if style == "wandb" else self._arguments(macro, words[at + 1 :])
        for name in self._data["parameters"] if style == "wandb" and self._domains else ():
            if "." in name:
                problem = "would reach wandb.config as a nested key; nest it, or rename it"
                self.problems.append((("parameters", name), problem))
        line = " ".join(w if re.fullmatch(r"[\w{}=+./-]+", w) else shlex.quote(w) for w in words)
        yield from ("command:", f"  run: {_flow(line)}", f"  args: {style}")

    def _needs_wandb(self, words: list[str]) -> bool:
        """Whether the script needs `wandb.config`, since its parser lacks some swept parameters."""
        scripts = (self._project / word for word in words if word.endswith(".py"))
        facts = next((facts_of(each) for each in scripts if each.is_file()), ScriptFacts())
        names = {name.partition(".")[0] for name in self._domains}
        is_parsed = facts.has_unread_options or names <= {*facts.options, *facts.switches}
        return facts.reads_wandb_config and not is_parsed

    def _arguments(self, macro: str, following: list[str]) -> list[str]:
        """Placeholders for the params, such as lists, that `args` formats unlike a W&B agent."""
        style, before = _STYLES[macro]
        for domain in self._domains.values() if style != "hydra" else ():
            if None in domain.get("choice", ()):  # the agent writes Python's word for it
                domain["choice"] = ["None" if v is None else v for v in domain["choice"]]
        if macro == "${args_no_hyphens}":
            names = []
        elif style == "hydra":
            names = list(self._domains)
        else:
            names = [n for n in self._data["parameters"] if style == "none" or self._is_compound(n)]
        words = []
        for name in names if self._domains else ():
            if placeholders_in(placeholder := f"{{params.{name}}}") != [f"params.{name}"]:
                raise _Untranslatable(
                    ("parameters", name), "cannot be passed by that name; rename it"
                )
            words += f"{before.format(name)}{placeholder}".split(" ")
        return [*words, "{args}"] if following else words

    def _is_compound(self, name: str) -> bool:
        if name not in self._domains:
            return any(key.startswith(f"{name}.") for key in self._domains)
        return any(isinstance(v, list | dict) for v in self._domains[name].get("choice", ()))

    def _space(self) -> Iterator[str]:
        """Yield the pipeline's YAML lines for `params` (the constants) and `space` (the rest).

        A null stays in `space`, as in `params` it unsets a key.
        """
        fixed = {
            name: domain["choice"][0]
            for name, domain in self._domains.items()
            if len(domain.get("choice", ())) == 1 and domain["choice"] != [None] and "." not in name
        }
        if fixed.keys() == self._domains.keys():
            fixed = {}
        if fixed:
            yield f"params: {_flow(fixed)}"
        yield "space:"
        for name, domain in self._domains.items():
            if name not in fixed:
                yield f"  {_flow(f'params.{name}')}: {_flow(domain)}"

    def _metric(self) -> Iterator[str]:
        metric = self._section("metric", ("name", "goal", "target"))
        if not isinstance(name := metric.get("name"), str):
            raise _Untranslatable(("metric", "name"), f"must name the score, not {_flow(name)}")
        goal = _one_of(_GOALS, metric.get("goal", "minimize"), "metric", "goal")
        yield f"objectives: {_flow({name: goal})}"
        if "target" in metric:
            yield f"target: {_flow(_number(metric, 'target', 'metric'))}"

    def _method(self) -> Iterator[str]:
        sampler = _one_of(_SAMPLERS, self._data.get("method"), "method")
        yield f"sampler: {sampler}"
        if self._data.get("run_cap") is not None:
            yield f"trials: {_count(self._data, 'run_cap', 1)}"
        elif sampler != "grid":
            yield f"trials: {_TRIALS}  # the sweep has no run_cap, so choose how many"

    def _pruner(self) -> Iterator[str]:
        if self._data.get(key := "early_terminate") is None:
            return
        band = self._section(key, ("type", "min_iter", "max_iter", "s", "eta", "strict"))
        kind = _one_of({"hyperband": "asha"}, band.get("type"), key, "type")
        eta = _count({"eta": 3, **band}, "eta", 2, key)
        # the lowest of the `s` brackets below `max_iter`
        if "max_iter" in band and "min_iter" not in band:
            first = max(
                1, _count(band, "max_iter", 1, key) // eta ** min(_count(band, "s", 1, key), 64)
            )
        else:
            first = _count(band, "min_iter", 1, key)
        yield f"pruner: {_flow({'type': kind, 'first_rung': first, 'reduction_factor': eta})}"


def _one_of(known: Mapping[str, str], value: Any, *path: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise _Untranslatable(path, f"must be one of {', '.join(known)}, not {_flow(value)}")
    return known[value]


def _number(section: Mapping[str, Any], key: str, *above: str) -> float:
    value = section.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise _Untranslatable((*above, key), f"must be a number, not {_flow(value)}")
    return value


def _count(section: Mapping[str, Any], key: str, least: int, *above: str) -> int:
    if (value := _number(section, key, *above)) % 1 or value < least:
        raise _Untranslatable((*above, key), f"must be a whole number from {least}, not {value}")
    return int(value)


def _domain(spec: Any, is_grid: bool) -> dict[str, Any]:
    if not isinstance(spec, dict):
        raise _Untranslatable((), f"must have value, values, or min and max, not {_flow(spec)}")
    try:
        written = _written_domain(spec)
        domain = Domain.model_validate(written)
    except OverflowError:
        raise _Untranslatable(
            (), f"{_flow(spec)} is too wide, as its bounds are exponents"
        ) from None
    except ValidationError as error:
        _, problem = next(iter(explain(error, written)))
        raise _Untranslatable((), f"{_flow(spec)} would be {_flow(written)}: {problem}") from None
    if is_grid and domain.is_continuous:
        raise _Untranslatable((), f"a grid cannot cover {_flow(spec)}; give values")
    return written


def _written_domain(spec: Mapping[str, Any]) -> dict[str, Any]:
    name = spec.get("distribution")
    if name not in (None, "constant", "categorical", *_RANGES):
        problem = f"{_flow(spec)} has no equivalent; give values, or one of {', '.join(_RANGES)}"
        raise _Untranslatable(("distribution",), problem)
    is_listed = name not in _RANGES and bool(spec.keys() & {"value", "values"})
    known = ["value" if "value" in spec else "values"] if is_listed else ["min", "max"]
    known += ["distribution", *(["q"] if str(name).startswith("q_") else [])]
    for key in (key for key in spec if key not in known):
        raise _Untranslatable((key,), f"{_flow(spec[key])} has no equivalent here; remove it")
    if is_listed:
        values = [spec["value"]] if "value" in spec else spec["values"]
        if isinstance(values, list):
            values = list({value_key(value): value for value in values}.values())
        return {"choice": values}
    low, high = _number(spec, "min"), _number(spec, "max")
    if name is None:
        name = "int_uniform" if type(low) is type(high) is int else "uniform"
    return _range(name, low, high, _number({"q": 1, **spec}, "q"))


def _range(name: str, low: float, high: float, q: float) -> dict[str, Any]:
    if name in ("log_uniform", "q_log_uniform"):
        low, high = _tidy(math.exp(low)), _tidy(math.exp(high))
    elif name == "inv_log_uniform":
        low, high = _tidy(math.exp(-high)), _tidy(math.exp(-low))
    if name == "q_uniform":  # W&B rounds to a multiple of q
        if q <= 0:
            raise _Untranslatable(("q",), f"must be above 0, not {q}")
        ends = [round(end / q) * q for end in (low, high)]
        if isinstance(q, int):
            return {"int": ends, "step": q}
        return {"uniform": list(map(_tidy, ends)), "step": q}
    if name.startswith("q_"):
        if q != 1:
            raise _Untranslatable(
                ("q",), f"{name} has an equivalent only for 1, not {q}; give values"
            )
        return {"logint": [round(low), round(high)]}
    return {{"uniform": "uniform", "int_uniform": "int"}.get(name, "loguniform"): [low, high]}


def _tidy(number: float) -> float:
    return float(f"{number:.12g}")


def _flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_flow(k)}: {_flow(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    is_plain = isinstance(value, str) and re.fullmatch(
        r"(?!(?:true|false|null|yes|no|on|off)\Z)[a-z][\w./-]*", value, re.IGNORECASE
    )
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)
