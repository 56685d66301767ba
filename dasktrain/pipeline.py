"""A pipeline built in Python."""

from __future__ import annotations

from pathlib import Path
from typing import Any


class Pipeline:
    """A pipeline built in Python, which takes the keys of a pipeline file as keyword arguments.

    Functions and classes can be passed wherever a file takes an import name. Keys and types are
    validated immediately; imports and data paths are checked when the pipeline runs.

    Example:
        pipeline = dasktrain.Pipeline(
            name="mine",
            steps=[{"name": "fit", "type": "train", "function": train, "params": {"lr": 0.1}}],
        )
    """

    def __init__(self, **keys: Any) -> None:
        from dasktrain.spec.load.objects import Freezer
        from dasktrain.spec.load.resolving import resolve_pipeline

        resolve_pipeline(Freezer(Path.cwd(), names_only=True).freeze(keys, "Pipeline"), "pipeline")
        self.keys = keys

    def __repr__(self) -> str:
        steps = ", ".join(str(step["name"]) for step in self.keys["steps"])
        return f"<Pipeline {self.keys.get('name', 'pipeline')}: {steps}>"
