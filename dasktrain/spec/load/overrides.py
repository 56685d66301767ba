"""Changing a pipeline's keys by dotted path: `--set` at the start, and `dasktrain set` later."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.checks.credentials import refuse_credential_in
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.document import Document
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.load.yaml_file import read_text
from dasktrain.spec.pipeline import PipelineSpec, Step
from dasktrain.spec.plain import MISSING, same
from dasktrain.spec.planning.changes import changes, differences
from dasktrain.spec.planning.plan import StepPlan, plan_steps
from dasktrain.spec.schema.settings import KeyPath, suggest
from dasktrain.spec.schema.space import DOMAIN_KINDS

_SECRET_KEY = re.compile(r"\s*track\b(\.\w+)*")
"""Matches the keys whose values are never quoted in errors, since they may hold a credential."""


def apply_overrides(document: Document, overrides: Iterable[str], label: str = "--set") -> Document:
    data, places = copy.deepcopy(document.data), dict(document.places)
    bare = dict(document.bare_switches)
    for override in overrides:
        secret = _SECRET_KEY.match(override)
        flag = f"{label} {secret[0] if secret else override}"
        key, equals, text = override.partition("=")
        if not secret:
            refuse_credential_in(f"{label} {key}" if equals else label, override)
        if not equals or not all(key.split(".")):
            raise InputError(f"{flag}: write it as dotted.key=value")
        try:
            # YAML would read a value that starts with "#" as a comment.
            read = Document(flag, text) if text.startswith("#") else read_text(text, flag)
        except InputError:
            if secret:  # the reader's message may quote the value
                raise InputError(f"{flag}: is not valid YAML; write track.mlflow=URI") from None
            raise
        if not secret:
            refuse_credential_in(f"{label} {key}", read.data, key)
        path = _assign(data, key.strip().split("."), read.data, flag)
        bare = {old: word for old, word in bare.items() if old[: len(path)] != path}
        bare |= {(*path, *below): word for below, word in read.bare_switches.items()}
        places = {old: place for old, place in places.items() if old[: len(path)] != path}
        for length in range(1, len(path) + 1):
            places.setdefault(path[:length], flag)
    return Document(document.label, data, places, bare)


def _assign(data: Any, parts: list[str], value: Any, flag: str) -> KeyPath:
    """Set the key that `parts` name in `data`, creating mappings as needed, and return its path."""
    path: KeyPath = ()
    while True:
        if not isinstance(data, list | dict):
            raise InputError(f"{flag}: {'.'.join(map(str, path))} is {data!r}, which has no keys")
        key, parts = _next_key(data, parts, path, flag)
        path = (*path, key)
        if not parts:
            data[key] = value  # type: ignore[index]
            return path
        child = data.get(key) if isinstance(data, dict) else data[int(key)]
        # A component written as `NAME` becomes `{type: NAME}`, so that it can take an argument.
        bare_name = isinstance(child, str) and "params" not in path
        if child is None or bare_name:
            child = data[key] = {} if child is None else {"type": child}  # type: ignore[index]
        data = child


def _next_key(
    data: list[Any] | dict[str, Any], parts: list[str], path: KeyPath, flag: str
) -> tuple[str | int, list[str]]:
    """Split `parts` into the next key of `data`, which may contain dots, and the remainder."""
    if isinstance(data, dict):
        keys: dict[str, str | int] = {key: key for key in data}
    else:
        named = (item.get("name") if isinstance(item, dict) else None for item in data)
        keys = {str(name or position): position for position, name in enumerate(named)}
    if path[-1:] == ("space",):
        # `step` is also a common name of a setting, so it means a domain's only after a known key.
        if parts[-1] == "step" and ".".join(parts[:-1]) in keys and ".".join(parts) not in keys:
            return ".".join(parts[:-1]), parts[-1:]
        end = next((i for i, p in enumerate(parts) if i > 1 and p in (*DOMAIN_KINDS, "when")), None)
        return ".".join(parts[:end]), parts[end:] if end else []
    for length in range(len(parts), 0, -1):
        if (name := ".".join(parts[:length])) in keys:
            return keys[name], parts[length:]
    if isinstance(data, dict):
        return parts[0], parts[1:]
    where = ".".join(map(str, path))
    raise InputError(f'{flag}: {where} has no "{parts[0]}"; {suggest(parts[0], keys)}')


Data = dict[str, Any]
_KEYS_FOR_STEPS = {"defaults", *(Step.model_fields.keys() - PipelineSpec.model_fields.keys())}


def with_keys_set(stored: Data, plans: Mapping[str, StepPlan], assignments: Sequence[str]) -> Data:
    """Apply `KEY=VALUE` assignments to a stored pipeline. Forbidden ones raise `InputError`."""
    for assignment in assignments:
        key = assignment.partition("=")[0].strip()
        if key.partition(".")[0] in ("project", "files"):
            raise InputError(f"{assignment}: {key} says what the run has hashed; edit the file")
        if key.partition(".")[0] in _KEYS_FOR_STEPS:
            in_a_step = f"steps.{next(iter(plans))}.{key.removeprefix('defaults.')}"
            raise InputError(f"{assignment}: set it for each step, as in {in_a_step}")
    document = apply_overrides(Document("the pipeline", stored), assignments, "set")
    data = resolve_pipeline(document, stored["name"])
    new = checked_plans(data, plans, document)
    budgets = tuple(f"steps.{name}.trials: " for name in plans)
    if refused := [line for line in changes(plans, new) if not line.startswith(budgets)]:
        raise InputError(
            f"{refused[0]} would change results, so `set` refuses it. Edit the pipeline, and "
            "continue the run with --update"
        )
    return data


def checked_plans(data: Data, old: Mapping[str, StepPlan], source: Document) -> dict[str, StepPlan]:
    """Plan and validate `data`, with the `models_folder` contents that the `old` plans have."""
    plans = plan_steps(PipelineSpec.model_validate(data), {n: p.folder for n, p in old.items()})
    validate_plans(plans, source)
    return plans


def what_was_set(written: Data, steered: Data) -> list[str]:
    """Describe each key that `dasktrain set` has changed, with its old and new values."""
    return list(differences(_by_name(written), _by_name(steered)))


def carried_over(written: Data, steered: Data, rewritten: Data) -> Data:
    """Reapply the changes that `dasktrain set` made to a pipeline file that may have been edited.

    This is a three-way merge: `written` is the original, `steered` has the changes, and `rewritten`
    is the file as it is now, which wins any conflict.
    """
    merged: Data = _merged(*map(_by_name, (written, steered, rewritten)))
    return merged | {"steps": list(merged["steps"].values())}


def _by_name(data: Data) -> Data:
    return data | {"steps": {step["name"]: step for step in data["steps"]}}


def _merged(before: Any, ours: Any, theirs: Any) -> Any:
    if same(before, ours):
        return theirs
    parts: Iterable[Any] = ({} if before is MISSING else before, ours, theirs)
    if all(isinstance(part, dict) for part in parts):
        found = {key: _merged(*(p.get(key, MISSING) for p in parts)) for key in theirs | ours}
        return {key: value for key, value in found.items() if value is not MISSING}
    return ours if same(before, theirs) else theirs
