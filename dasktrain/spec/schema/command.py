"""The schema of the `command` key, which describes a training script and its files."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from dasktrain.spec.schema.command_line import placeholders_in, relative_to_folder, words_of
from dasktrain.spec.schema.config_file import SUFFIXES
from dasktrain.spec.schema.settings import Settings, refuse

_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|<|[12&]?>>?(&\d)?")


def _splittable(written: str | list[Any]) -> str | list[Any]:
    for item in written if isinstance(written, list) else ():
        if isinstance(item, dict):
            raise ValueError('has a mapping for a word; put a placeholder in quotes, as "{seed}"')
    try:
        words = words_of(written)
    except ValueError as error:
        raise ValueError(f"cannot be split into words: {str(error).lower()}") from None
    if not words:
        raise ValueError("is empty; give at least one word")
    for word in filter(_SHELL_OPERATOR.fullmatch, words) if isinstance(written, str) else ():
        raise ValueError(
            f'has "{word}", but no shell runs it; put the line in a script, and run `sh SCRIPT`. '
            "To pass it as an argument, write the words as a list"
        )
    return written


def _needs_no_expansion(written: str | list[Any]) -> str | list[Any]:
    """Refuse now what would make a `notify` command fail only when it is needed."""
    for word in words_of(written):
        if "\0" in word:
            raise ValueError("has a NUL, which no argument can hold")
        if re.fullmatch(r"\$(\w+|\{\w+\})", word, re.ASCII):
            raise ValueError(
                f'has "{word}", but no shell expands it; run a script that reads the variable'
            )
        for name in placeholders_in(word):
            raise ValueError(
                f"has no placeholders: the command reads event, run and message as JSON on its "
                f"input. For a literal {{{name}}}, write {{{{{name}}}}}"
            )
    return written


def _one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError) as error:
        raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None
    if groups != 1:
        raise ValueError(
            f"'{pattern}' has {groups} groups; put one around the number, as in 'loss (\\S+)', "
            "and write any other as (?:...)"
        )
    return pattern


def _within_the_folder(path: str) -> str:
    parts = relative_to_folder(path).split("/")
    if path.startswith(("/", "~")) or ".." in parts or parts in ([""], ["{folder}"]):
        raise ValueError(
            f'"{path}" is not inside the trial\'s own folder; have the script write to a relative '
            "path, such as out/last.pt, and name that"
        )
    return path


def _config_file(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in path.split("/"):
        raise ValueError(f'"{path}" is not inside the project; give its path from there')
    if not path.lower().endswith(SUFFIXES):
        raise ValueError(
            f'"{path}" has no known format; its name must end in {", ".join(SUFFIXES)}'
        )
    return path


Words = Annotated[str | list[Any], AfterValidator(_splittable)]
NotifyWords = Annotated[Words, AfterValidator(_needs_no_expansion)]
OwnPath = Annotated[str, Field(min_length=1), AfterValidator(_within_the_folder)]


class Command(Settings):
    run: Words
    args: Literal["flags", "values", "hydra", "wandb", "none"] = "flags"
    config: Annotated[str, AfterValidator(_config_file)] | None = None
    logger: Literal["output", "tensorboard", "wandb", "mlflow"] | None = None
    patterns: dict[str, Annotated[str, AfterValidator(_one_group)]] = {}
    metrics_file: OwnPath | None = None
    checkpoint: OwnPath | None = None
    resume: Words | None = None
    model: OwnPath | None = None

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        if self.resume and not self.checkpoint:
            raise refuse("is added when there is a checkpoint; name that too", "resume")
        if self.patterns and self.metrics_file:
            raise refuse("are for the output, which metrics_file replaces; keep one", "patterns")
        if self.logger and self.metrics_file:
            raise refuse("and metrics_file are two sources of scores; keep one", "logger")
        if self.patterns and self.logger not in (None, "output"):
            raise refuse(f"are for the output, not for {self.logger}; keep one", "patterns")
        return self
