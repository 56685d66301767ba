"""Resolving a component's name and arguments to the class or function that they stand for."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dasktrain.errors import InputError, SettingError
from dasktrain.project.code import resolve
from dasktrain.spec.schema.settings import (
    Component,
    is_reference,
    refuse_text_for_switches,
    suggest,
)

FUNCTION_ARGUMENTS = ("lr_lambda", "scale_fn", "distance_function")
"""Arguments of torch's classes that take a function, which a pipeline gives by import name."""
TORCH_REFUSES = "torch refuses these arguments: "

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Registry:
    """Looks up torch's optimizers, schedulers or losses by the name that a pipeline uses.

    Case, underscores and `suffix` are optional: `StepLR` is `step`, `step_lr` or `steplr`.
    """

    def __init__(self, classes: Mapping[str, type], suffix: str = "", **aliases: str) -> None:
        self._classes: dict[str, type] = {}
        self._suggested_names = list(aliases)
        for name, cls in classes.items():
            short = name.removesuffix(suffix)
            self._classes[name.lower()] = self._classes[short.lower()] = cls
            words = re.sub(r"(?<=[a-z])(?=[A-Z].)|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", short)
            self._suggested_names.append((words if suffix else short).lower())
        self._classes.update({alias: classes[name] for alias, name in aliases.items()})

    def find(self, key: str, name: str) -> Any:
        if is_reference(name):
            return find_reference(key, name)
        found = self._classes.get(name.lower().replace("_", ""))
        if found is None:
            raise unknown_name(key, name, self._suggested_names)
        return found


@contextlib.contextmanager
def blaming(key: str, *errors: type[Exception], prefix: str = "") -> Iterator[None]:
    """Re-raise any of `errors` as a `SettingError` of `key`, unless it is one already."""
    try:
        yield
    except SettingError:
        raise
    except errors as error:
        raise SettingError(key, f"{prefix}{error}") from None


def unknown_name(key: str, name: str, known: list[str]) -> SettingError:
    problem = f'"{name}" is neither built in nor module:attribute; {suggest(name, known)}'
    return SettingError(key, problem)


def find_reference(key: str, name: str) -> Any:
    """Import the user's callable `name`. `key` is the setting to blame in an error."""
    if not is_reference(name):
        raise SettingError(key, f'"{name}" is not an import name; write it as module:attribute')
    try:
        found = resolve(name)
    except InputError as error:
        raise SettingError(key, str(error)) from None
    except ModuleNotFoundError as error:
        raise SettingError(key, f'cannot import "{name}": {error}') from error
    if not callable(found):
        raise SettingError(key, f'"{name}" is a {type(found).__name__}, not a function or class')
    return found


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """The parameters of `target`, or `None` for compiled code that has no signature."""
    try:
        return inspect.signature(target).parameters
    except ValueError:
        return None


def is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in _VARIADIC


def check_arguments(
    key: str, target: Callable[..., Any], arguments: Mapping[str, Any], positional: int = 0
) -> None:
    """Raise `SettingError` unless `target` can be called with the keyword `arguments`.

    `positional` is how many positional arguments the trainer passes before them.
    """
    parameters = parameters_of(target)
    if parameters is None:
        return
    name = getattr(target, "__name__", type(target).__name__)
    named = [each for each in parameters.values() if each.kind not in _VARIADIC][positional:]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        known = [each.name for each in named]
        for argument in arguments:
            if argument not in known:
                problem = f"{name} has no such argument; {suggest(argument, known)}"
                raise SettingError(f"{key}.{argument}", problem)
    refuse_text_for_switches(key, parameters, arguments)
    for each in named:
        if is_required(each) and each.name not in arguments:
            raise SettingError(f"{key}.{each.name}", f"is required by {name}; add it")
    try:
        inspect.signature(target).bind(*[None] * positional, **arguments)
    except TypeError as error:
        problem = f"{name} is called with {positional} value(s) before its arguments: {error}"
        raise SettingError(key, problem) from None


def with_functions(key: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, with the import names in `FUNCTION_ARGUMENTS` resolved."""
    return {
        name: find_reference(f"{key}.{name}", value)
        if name in FUNCTION_ARGUMENTS and isinstance(value, str)
        else value
        for name, value in arguments.items()
    }


def is_factory(target: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
    """Whether `target` must be called first to get the function, instead of being the function.

    True for a class, and for a function that has no `*args` and needs nothing but `arguments`.
    """
    if inspect.isclass(target):
        return True
    parameters = parameters_of(target) if inspect.isfunction(target) else None
    return parameters is not None and not any(
        each.kind is each.VAR_POSITIONAL or (is_required(each) and name not in arguments)
        for name, each in parameters.items()
    )


def check_function(key: str, component: Component, positional: int) -> None:
    target = find_reference(key, component.type)
    factory = is_factory(target, component.arguments)
    check_arguments(key, target, component.arguments, 0 if factory else positional)


def build_function(key: str, component: Component) -> Callable[..., Any]:
    """The user's function with its arguments bound, or what their class or factory makes."""
    target: Callable[..., Any] = find_reference(key, component.type)
    if not is_factory(target, arguments := component.arguments):
        return functools.partial(target, **arguments) if arguments else target
    made: object = target(**arguments)
    if not callable(made):
        kind = type(made).__name__
        raise SettingError(key, f'"{component.type}" made a {kind}, which cannot be called')
    return made
