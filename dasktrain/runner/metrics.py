"""Turning the metrics that a trial reports or returns into plain numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dasktrain.errors import TrialError

_MAX_WHOLE_METRIC = 3 * 10**38
"""What TensorBoard can hold."""


def final_metrics(result: Any, objectives: Mapping[str, str]) -> dict[str, float] | None:
    """What a trial's function has returned. With one objective, that may be a bare number."""
    if result is not None and not isinstance(result, Mapping) and len(objectives) == 1:
        result = dict.fromkeys(objectives, result)
    return None if result is None else plain_metrics(result)


def plain_metrics(metrics: Any) -> dict[str, float]:
    """Validate `metrics`, and convert scalars of any library to Python's `int` or `float`."""
    if not isinstance(metrics, Mapping):
        raise TrialError(f'metrics are a mapping such as {{"loss": 0.5}}, not {metrics!r:.60}')
    plain = {}
    for name, value in metrics.items():
        is_scalar = getattr(value, "shape", None) is not None and all(n == 1 for n in value.shape)
        number = value.item() if is_scalar and hasattr(value, "item") else value
        if (
            not isinstance(name, str)
            or not hasattr(number, "__float__")
            or hasattr(number, "shape")
        ):
            raise TrialError(
                f"the metric {name!r} is {value!r:.60}; a metric is one number with a text "
                "name. Write anything else to trial.folder"
            )
        if isinstance(number, int) and abs(number) > _MAX_WHOLE_METRIC:
            raise TrialError(
                f"the metric {name!r} is a whole number beyond {_MAX_WHOLE_METRIC:.0e}; "
                "report its logarithm"
            )
        plain[str(name)] = int(number) if isinstance(number, int) else float(number)
    return plain
