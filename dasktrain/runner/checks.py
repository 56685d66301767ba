"""The checks that need the user's code or torch, and so run in a runner."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dasktrain.errors import InputError, SettingError
from dasktrain.project.code import ProjectCode, importing, resolve
from dasktrain.protocol.runner_messages import CheckAlgorithm, CheckDesc, Probe, RunnerSetup
from dasktrain.runner import tracebacks

_METHODS = {"sampler": "propose", "pruner": "prune"}


def _references(desc: Mapping[str, Any]) -> list[str]:
    if "function" in desc:
        return [desc["function"]]
    from dasktrain.training.checks import references

    return references(desc)


def probe(order: Probe, setup: RunnerSetup) -> str | None:
    try:
        for desc in order.descs:
            with importing():
                for reference in _references(desc):
                    resolve(reference)
            if setup.devices and "function" not in desc:
                from dasktrain.training.devices import check_device

                check_device(len(setup.devices))
    except ModuleNotFoundError as error:
        return f'it lacks the module "{error.name}"'
    except (Exception, SystemExit) as error:
        return tracebacks.describe(error)
    return None


def check(order: CheckDesc | CheckAlgorithm, code: ProjectCode) -> tuple[str, str] | None:
    try:
        if isinstance(order, CheckAlgorithm):
            factory = _load(order.key, order.reference, code)
            _bind(order.key, factory, "with these arguments", (), order.arguments)
            if inspect.isclass(factory) and not hasattr(factory, _METHODS[order.key]):
                raise SettingError(order.key, f"needs a method {_METHODS[order.key]}; add it")
            return None
        for reference in _references(order.desc):
            found = _load(_key_of(reference, order.desc) or "trainer", reference, code)
        if "function" in order.desc:
            _bind("function", found, "with the trial as its one argument", (None,), {})
            if inspect.iscoroutinefunction(found) or inspect.isgeneratorfunction(found):
                raise SettingError("function", "must be a plain function; use trial.report")
        else:
            from dasktrain.training.checks import check_desc

            check_desc(order.desc, evaluate=order.evaluates, objectives=order.objectives)
    except SettingError as error:
        return error.key, error.problem
    return None


def strays(code: ProjectCode) -> list[str]:
    files = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    paths = (Path(file) for file in files if isinstance(file, str) and file.endswith(".py"))
    own = {path.relative_to(code.project) for path in paths if path.is_relative_to(code.project)}
    installed = {"site-packages", "dist-packages", "dasktrain", f"python3.{sys.version_info.minor}"}
    return sorted(
        str(path)
        for path in own
        if installed.isdisjoint(path.parts) and not (code.snapshot / path).exists()
    )


def _key_of(reference: str, value: Any) -> str | None:
    """The dotted key at which `reference` stands, or that of the component whose type it is."""
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        if item == reference or (isinstance(item, dict) and item.get("type") == reference):
            return str(key)
        if isinstance(item, dict | list) and (below := _key_of(reference, item)):
            return f"{key}.{below}"
    return None


def _load(key: str, reference: str, code: ProjectCode) -> Any:
    module = reference.partition(":")[0]
    try:
        with importing():
            found = resolve(reference)
    except InputError as error:
        raise SettingError(key, str(error)) from None
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise SettingError(key, f'no module "{missing}"; {_hint(missing, code)}') from None
        if isinstance(error, SystemExit):
            guard = (
                'put what the script does, such as parse_args, under `if __name__ == "__main__":`'
            )
            raise SettingError(key, f'"{module}" exits as it is imported; {guard}') from None
        problem = f'importing "{module}" failed; mend it:\n{tracebacks.describe(error)}'
        raise SettingError(key, problem) from None
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "/")
    own = code.project.joinpath(*module.split("."))
    in_project = file in (own.with_suffix(".py"), own / "__init__.py")
    if in_project and not (code.snapshot / file.relative_to(code.project)).exists():
        problem = f"{file} is left out of the run's snapshot; take it out of .gitignore"
        raise SettingError(key, problem)
    return found


def _hint(module: str, code: ProjectCode) -> str:
    import difflib

    known = [
        ".".join(path.relative_to(code.snapshot).with_suffix("").parts)
        for path in code.snapshot.rglob("*.py")
    ]
    if close := difflib.get_close_matches(module, known, n=1):
        return f'did you mean "{close[0]}"?'
    return f"put {module.replace('.', '/')}.py in {code.project}, or install it"


def _bind(
    key: str, found: Any, how: str, positional: tuple[Any, ...], named: dict[str, Any]
) -> None:
    if not callable(found):
        raise SettingError(key, f"names a {type(found).__name__}; name a function or a class")
    try:
        signature = inspect.signature(found)
    except ValueError:  # written in C, so there is nothing to compare with
        return
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        raise SettingError(key, f"cannot be called {how}: {error}") from None
