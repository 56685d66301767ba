"""Converting a pipeline as written to its stored form, with `defaults` copied into the steps."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError

from dasktrain.spec.checks.credentials import refuse_credentials
from dasktrain.spec.document import Document
from dasktrain.spec.pipeline import (
    KEYS_OF_TYPE,
    MAX_STEPS,
    TYPED_KEYS,
    Defaults,
    PipelineSpec,
    Resources,
    Step,
)
from dasktrain.spec.plain import MAX_EXPANDED_BYTES, canonical, merge
from dasktrain.spec.schema.settings import KeyPath, explain, suggest
from dasktrain.spec.work import KINDS

# These keys stay in `defaults` instead of being copied into the steps, because a parent's desc and
# objectives have to override the defaults but not the step.
_LAYERED = set(Defaults.model_fields)
_STEP_KEYS = {field.alias or name for name, field in Step.model_fields.items()}
_SECTIONS = {"resources": Resources} | {k: v for kind in KINDS for k, v in kind.schemas().items()}


def resolve_pipeline(document: Document, default_name: str) -> dict[str, Any]:
    """Validate a pipeline's keys and return its stored form. Problems raise `InputError`."""
    if not isinstance(document.data, dict):
        found = "is empty" if document.data is None else "must be a mapping"
        raise document.error((), f"{found}; a pipeline needs at least `steps`")
    _refuse_bare_switches(document)
    known = PipelineSpec.model_fields
    written = {k: v for k, v in document.data.items() if v is not None or k not in known}
    # A key that starts with "x-" only holds anchors for the rest of the file.
    written = {key: value for key, value in written.items() if not str(key).startswith("x-")}
    refuse_credentials(document, written)
    data = {"name": default_name, **written}
    defaults, steps = data.get("defaults", {}), data.get("steps")
    if isinstance(defaults, dict) and isinstance(steps, list):
        if len(steps) > MAX_STEPS:
            problem = f"there are {len(steps):,}; the limit is {MAX_STEPS:,}"
            raise document.error(("steps",), problem)
        _check_defaults(document, defaults, steps)
        copied = {key: value for key, value in defaults.items() if key not in _LAYERED}
        if len(steps) * len(canonical(copied)) > MAX_EXPANDED_BYTES:
            limit = f"the limit of {MAX_EXPANDED_BYTES >> 20} MB"
            raise document.error(("defaults",), f"copied into every step, they pass {limit}")
        _check_unset(document, ("defaults",), defaults)
        for position, step in enumerate(steps):
            _check_unset(document, ("steps", position), step)
        data["defaults"] = {key: value for key, value in defaults.items() if key in _LAYERED}
        data["steps"] = [_with_defaults(step, defaults) for step in steps]
    try:
        PipelineSpec.model_validate(data)
    except ValidationError as error:
        raise document.errors(explain(error, data)) from None
    return data


def _refuse_bare_switches(document: Document) -> None:
    """Reject an unquoted `yes`, `no`, `on` or `off` in `params`, which have no declared types."""
    problems = []
    for path, word in document.bare_switches.items():
        is_param = any(str(part).partition(".")[0] == "params" for part in path)
        if is_param and path[0] in ("steps", "defaults"):
            meant = "true" if word.lower() in ("yes", "on") else "false"
            problems.append((path, f"write {meant}, or quote '{word}' if it is text"))
    if problems:
        raise document.errors(problems)


def _applies(key: str, kind: Any) -> bool:
    """Whether `key` in `defaults` applies to a step whose type is `kind`."""
    if (key, kind) == ("repeats", "search"):  # `defaults.repeats` is for train steps only
        return False
    return key not in TYPED_KEYS or key in KEYS_OF_TYPE.get(str(kind), TYPED_KEYS)


def _check_defaults(document: Document, defaults: dict[str, Any], steps: list[Any]) -> None:
    kinds = [step.get("type", defaults.get("type")) for step in steps if isinstance(step, dict)]
    for key in defaults:
        if key not in _STEP_KEYS:
            raise document.error(("defaults", key), f"unknown key; {suggest(key, _STEP_KEYS)}")
        if kinds and not any(_applies(key, kind) for kind in kinds):
            way = "a search takes it only from its own step" if key == "repeats" else "remove it"
            raise document.error(("defaults", key), f"no step has a type that uses it; {way}")


def _check_unset(document: Document, path: KeyPath, keys: Any) -> None:
    """Reject an unknown key set to null, which merging would drop before validation sees it."""
    for section, settings in _SECTIONS.items():
        written = keys.get(section) if isinstance(keys, dict) else None
        for key, value in written.items() if isinstance(written, dict) else ():
            if value is None and key not in settings.model_fields:
                hint = suggest(key, settings.model_fields)
                raise document.error((*path, section, key), f"unknown key; {hint}")


def _with_defaults(step: Any, defaults: dict[str, Any]) -> Any:
    if not isinstance(step, dict):
        return step
    kind = step.get("type", defaults.get("type"))
    shared = {k: v for k, v in defaults.items() if k not in _LAYERED and _applies(k, kind)}
    merged = {}
    for key in step | shared:
        weak, value = shared.get(key), step.get(key, shared.get(key))
        if key == "space" and isinstance(value, dict):  # domains replace, and never merge
            domains = (weak if isinstance(weak, dict) else {}) | value
            value = {name: domain for name, domain in domains.items() if domain is not None}
        elif key not in _LAYERED:
            value = merge(weak, value, plain=key not in ("sampler", "pruner"))
        if value is not None or key in _LAYERED or key == "from" or key not in _STEP_KEYS:
            merged[key] = value
    return merged
