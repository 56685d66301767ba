"""Applying `dasktrain set` to a stored pipeline, and preserving those changes on a restart."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dasktrain.errors import InputError
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.document import Document
from dasktrain.spec.load.overrides import apply_overrides
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.pipeline import PipelineSpec, Step
from dasktrain.spec.plain import MISSING, same
from dasktrain.spec.planning.changes import changes, differences
from dasktrain.spec.planning.plan import StepPlan, plan_steps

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
