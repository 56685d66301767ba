"""Work that runs a user's script, which gets its params as arguments or in a config file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from dasktrain.spec.globs import match_of
from dasktrain.spec.plain import MISSING, look_up
from dasktrain.spec.schema import command_line
from dasktrain.spec.schema.command_line import ARGS, PLACEHOLDERS, placeholders_in, words_of
from dasktrain.spec.work.base import Plan, Problem, Work

if TYPE_CHECKING:
    from dasktrain.spec.schema.settings import Problems, Settings

_PATH_KEYS = ("checkpoint", "model", "metrics_file")
_BOOLEANS = {"true": True, "false": False}
_KNOWN_BEFOREHAND = ("params", "seed", "data_seed", "fold", "folds")


def _long_form(command: Any) -> Any:
    """Expand `command: python train.py`, as a string or a list, to `{run: ...}`."""
    return {"run": command} if isinstance(command, str | list) else command


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _as_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).lower())


class CommandWork(Work):
    """A trial that runs a script. The desc is read as plain data, so runners need no pydantic."""

    kind = "command"
    runner_module = "dasktrain.scripts.kind"
    is_subprocess = True
    how_to_checkpoint = "save after each epoch, and name the files in command.checkpoint"
    naming_keys = ("command",)
    settings_key = "params"
    searchable = "params.<name>"

    has_dotted_params = True
    rewinds_history = False

    @classmethod
    def key_type(cls, key: str) -> Any:
        from pydantic import BeforeValidator

        mapping = super().key_type(key)
        return Annotated[mapping, BeforeValidator(_long_form)] if key == "command" else mapping

    @classmethod
    def schemas(cls) -> dict[str, type[Settings]]:
        from dasktrain.spec.schema.command import Command

        return {"command": Command}

    def merge_params(self, weak: Mapping[str, Any], strong: Mapping[str, Any]) -> Any:
        if look_up(self.desc, "command.args") == "hydra":
            return command_line.merge_overrides(weak, strong)
        return super().merge_params(weak, strong)

    @property
    def code(self) -> list[str]:
        return self.words("run")

    @cached_property
    def keys(self) -> Mapping[str, Any]:
        written: Mapping[str, Any] = _long_form(self.desc["command"])
        return {key: value for key, value in written.items() if value is not None}

    def words(self, key: str) -> list[str]:
        """The argv of the command's `run` or `resume` key, with placeholders not yet filled in."""
        return words_of(self.keys.get(key, ()))

    @property
    def uses_torchrun(self) -> bool:
        launchers = ("torchrun", "torch.distributed.run")
        return any(os.path.basename(word) in launchers for word in self.words("run"))

    @property
    def uses_a_shell(self) -> bool:
        """Whether a shell or a shell script appears anywhere in argv, as after `env` or `nice`."""
        shells = ("sh", "bash", "zsh", "dash")
        return any(os.path.basename(w) in shells or w.endswith(".sh") for w in self.words("run"))

    @property
    def gets_parent_files(self) -> bool:
        return self.names_parent_model

    @property
    def restart_advice(self) -> str:
        if "checkpoint" in self.paths:
            return ""
        return "to resume where the script was, give its command a checkpoint"

    @property
    def names_parent_model(self) -> bool:
        return "parent_model" in self._placeholders("run", "resume")

    @property
    def can_checkpoint(self) -> bool:
        return "checkpoint" in self.keys

    @property
    def gets_its_seed(self) -> bool:
        return "seed" in self._placeholders("run")

    @cached_property
    def paths(self) -> dict[str, str]:
        return {
            key: command_line.fill(command_line.relative_to_folder(self.keys[key]), self._values)
            for key in _PATH_KEYS
            if key in self.keys
        }

    @property
    def config(self) -> str | None:
        if "config" not in self.keys:
            return None
        return command_line.fill(command_line.relative_to_folder(self.keys["config"]), self._values)

    @property
    def style(self) -> str:
        """The format in which params without a placeholder are appended as arguments."""
        style: str = self.keys.get("args", "flags")
        return "none" if style == "wandb" or "config" in self.keys else style

    @property
    def params(self) -> dict[str, Any]:
        """The trial's params, flattened to dotted names."""
        return dict(command_line.flattened(self._values["params"]))

    @property
    def unnamed_params(self) -> dict[str, Any]:
        """The params that are not used by a `{params...}` placeholder in `run` or `config`."""
        named = [*self._placeholders("run"), *placeholders_in(self.keys.get("config", ""))]
        passed = {
            name
            for each in named
            for name, _ in command_line.flattened({each: look_up(self._values, each)})
        }
        return {name: v for name, v in self.params.items() if f"params.{name}" not in passed}

    @property
    def options(self) -> dict[str, Any]:
        """The intended value of each `--name` option that passes a param, keyed by name."""
        options = self.unnamed_params if self.style in ("flags", "values") else {}
        line = "\0".join(self.words("run"))
        for name, param in re.findall(r"(?<![^\0])--([\w.-]+)[=\0]\{([^{}]+)\}(?![^\0])", line):
            value = look_up(self._values, param)
            if param.startswith("params.") and _as_boolean(value) is not None:
                options[name] = value
        return options

    @property
    def switches(self) -> dict[str, bool]:
        """The boolean `options`, including those whose value is the string "true" or "false"."""
        meant = {name: _as_boolean(value) for name, value in self.options.items()}
        return {name: value for name, value in meant.items() if value is not None}

    @property
    def omitted_switches(self) -> list[str]:
        """The params that are `False`, and are therefore passed by omitting their flag."""
        params = self.unnamed_params if self.style == "flags" else {}
        return [name for name, value in params.items() if value is False]

    def is_checkpoint_file(self, name: str) -> bool:
        saved = (self.paths[key] for key in ("checkpoint", "model") if key in self.paths)
        is_dasktrains = name.startswith(".dasktrain/")  # the folder that holds the kept model
        return not is_dasktrains and any(match_of(name, pattern) for pattern in saved)

    def command_line(
        self, *, folder: str, parent_model: str | None, checkpoint: str | None
    ) -> list[str]:
        given = {"folder": folder, "parent_model": parent_model, "checkpoint": checkpoint}
        values = self._values | {name: value for name, value in given.items() if value}
        run = self.words("run")
        resume = self.words("resume") if checkpoint else []
        is_hydra = self.keys.get("args") == "hydra"
        fill, words = command_line.fill_override if is_hydra else command_line.fill, []
        # `resume` goes where the params do, since a script may take only options there.
        for word in run if ARGS in run else [*run, ARGS]:
            if word == ARGS:
                words += [*self._arguments(), *(fill(w, values) for w in resume)]
            else:
                words.append(fill(word, values))
        return words

    @property
    def example_line(self) -> list[str]:
        return self.command_line(folder="{folder}", parent_model="{parent_model}", checkpoint=None)

    @property
    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {"params": {}}
        values |= {k: self.desc[k] for k in _KNOWN_BEFOREHAND if k in self.desc}
        return values | ({"folds": self.desc["folds"]["k"]} if "folds" in self.desc else {})

    def _arguments(self) -> Iterator[str]:
        for name, value in self.unnamed_params.items() if self.style != "none" else ():
            yield from command_line.as_arguments(name, value, self.style)

    def _ignores(self, key: str) -> bool:
        """Whether the param `key`, such as `params.lr`, never reaches the script."""
        if self.keys.get("args") != "none" or "config" in self.keys:
            return False
        named = self._placeholders("run")
        is_group_key = key.removeprefix("params.") in self._values["params"]
        return not any(
            _is_within(each, key) or (_is_within(key, each) and not is_group_key) for each in named
        )

    def _placeholders(self, *keys: str) -> list[str]:
        return [name for key in keys for word in self.words(key) for name in placeholders_in(word)]

    def inherited_by_evaluation(self) -> Mapping[str, Any]:
        """The desc without the training script's output paths and resume arguments."""
        kept = {k: v for k, v in self.keys.items() if k not in (*_PATH_KEYS, "resume")}
        return {**self.desc, "command": kept}

    def hashed(self) -> Mapping[str, Any]:
        if not isinstance(_long_form(self.desc.get("command")), Mapping):
            return self.desc
        words = {key: self.words(key) for key in ("run", "resume")}
        return {**self.desc, "command": {"args": "flags", "patterns": {}, **self.keys, **words}}

    def problems(self, step: Mapping[str, Any], *, evaluates: bool) -> Iterator[Problem]:
        from dasktrain.spec.schema.command import Command
        from dasktrain.spec.schema.settings import problems_in

        params = self.desc.get("params", {})
        if found := problems_in(_long_form(self.desc["command"]), Command, "command"):
            yield from found
            return
        if not isinstance(params, dict):
            yield "params", f"must be a mapping, not {params!r}"
            return
        yield from self._placeholder_problems()
        if re.match(r"\w+=", program := self.words("run")[0]):
            yield "command.run", f'no shell runs it, so write "env {program}" to set a variable'
        if evaluates and not self.gets_parent_files and "run" not in (step.get("command") or ()):
            problem = "an evaluate step after a command needs its own, which reads {parent_model}"
            yield "command", problem
        for name, value in command_line.flattened(params):
            if "\\u0000" in command_line.as_text([name, value]).replace("\\\\", ""):
                yield f"params.{name}", "holds a NUL character, which no argument can"

    def step_problems(self, plan: Plan) -> Problems:
        step = plan.step
        if step.processes and not self.uses_torchrun:
            yield ("processes",), "reaches a command only through torchrun; use it, or remove this"
        if plan.rungs.pause and not self.can_checkpoint:
            problem = "a paused trial needs a checkpoint; name its files in command.checkpoint"
            yield ("pruner", "pause"), problem
        for key in step.space:
            if key.startswith("params.") and self._ignores(key):
                problem = f"is not passed, with args: none; put {{{key}}} in the command"
                yield ("space", key), problem
        if self.gets_parent_files and not plan.parent_steps and not plan.folder:
            yield ("command",), "{parent_model} has no value, since the step has no parent"
        if self.gets_parent_files and step.take:
            yield ("take",), "gives settings and no weights, so {parent_model} has no value"
        if step.init == "parent" and not self.gets_parent_files:
            yield ("init",), "the command would not get the weights; give it {parent_model}"
        if step.export and step.type != "evaluate" and "model" not in self.keys:
            yield ("export",), "needs a model; name the file that the script saves in command.model"
        if step.folds and "fold" not in self._placeholders("run"):
            yield ("folds",), "the command would not know its fold; give it {fold} and {folds}"

    def _placeholder_problems(self) -> Iterator[Problem]:
        for key in ("run", "resume", "config", *_PATH_KEYS):
            if key not in ("run", "resume"):
                words = [command_line.relative_to_folder(self.keys.get(key, ""))]
            else:
                words = [word for word in self.words(key) if (key, word) != ("run", ARGS)]
            for name in (name for word in words for name in placeholders_in(word)):
                if problem := self._problem_with(name, key):
                    yield f"command.{key}", f"{{{name}}} {problem}"

    def _problem_with(self, placeholder: str, key: str) -> str | None:
        from dasktrain.spec.schema.settings import suggest

        if placeholder.startswith("params."):
            if look_up(self._values, placeholder) is not MISSING:
                return None
            known = (f"params.{name}" for name in self.params)
            return f"is not among the trial's params; {suggest(placeholder, known)}"
        if placeholder == "checkpoint":
            return None if key == "resume" else "has a value only in resume; move it there"
        if placeholder == "args":
            return "has to be a word of its own, in run"
        if placeholder in ("fold", "folds"):
            return None if "fold" in self.desc else "has no value, since the step has no folds"
        if placeholder not in PLACEHOLDERS:
            return (
                f"is not a placeholder; {suggest(placeholder, [*PLACEHOLDERS, 'checkpoint'])} "
                f"(to pass it as text, write {{{{{placeholder}}}}})"
            )
        if key in ("config", *_PATH_KEYS) and placeholder not in _KNOWN_BEFOREHAND:
            return "cannot be a part of this path, which starts at the trial's folder"
        return None
