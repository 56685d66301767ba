"""Work that is a user's function, which is called with a `Trial`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dasktrain.spec.work.base import Problem, Work


class FunctionWork(Work):
    kind = "function"
    runner_module = "dasktrain.runner.kinds.function"
    naming_keys = ("function",)
    settings_key = "params"
    searchable = "params.<name>"
    returns_metrics = True
    how_to_checkpoint = "call trial.report(metrics, checkpoint=state) and trial.restore()"
    restart_advice = (
        "there is no checkpoint, so trial.folder is empty again. Its files are saved by "
        "trial.report(metrics, checkpoint=True)"
    )

    @classmethod
    def key_type(cls, key: str) -> Any:
        from dasktrain.spec.schema.settings import Text

        return Text | None if key == "function" else super().key_type(key)

    @property
    def reference(self) -> str:
        """The function's import name, or the name of its pickle."""
        return str(self.desc["function"])

    @property
    def entry_module(self) -> str:
        return self.reference.partition(":")[0]

    def problems(self, step: Mapping[str, Any], *, evaluates: bool) -> Iterator[Problem]:
        from dasktrain.spec.schema.settings import is_reference

        function, params = self.desc["function"], self.desc.get("params", {})
        if not isinstance(function, str) or not is_reference(function):
            yield "function", f'write it as "module:name", not {function!r}'
        elif not isinstance(params, dict):
            yield "params", f"must be a mapping, not {params!r}"
        elif evaluates and not step.get("function"):
            yield "function", "an evaluate step after a function needs a function of its own"
