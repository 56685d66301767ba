"""Passing on the scalars that the script logs. Its own logging goes on as before."""

from __future__ import annotations

import functools

from .imports import when_imported
from .training import loop_position

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import Any

    from .channel import Channel

    Logged = tuple[Mapping[Any, Any], Any]
    """Values by name, and the step that they were logged at."""


def _scalar(
    _: Any, tag: str, scalar_value: Any, global_step: Any = None, *__: Any, **___: Any
) -> Logged:
    return {tag: scalar_value}, global_step


def _scalars(
    _: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *__: Any, **___: Any
) -> Logged:
    return {f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step


def _wandb_row(_: Any, data: Any, step: Any = None, *__: Any, **___: Any) -> Logged:
    return data, step


def _mlflow_metric(
    _: Any,
    run_id: str,
    key: str,
    value: Any,
    timestamp: Any = None,
    step: Any = None,
    *__: Any,
    **___: Any,
) -> Logged:
    return {key: value}, step or None  # MLflow fills in 0


def _mlflow_batch(_: Any, run_id: str, metrics: Any = (), *__: Any, **___: Any) -> Logged:
    return {each.key: each.value for each in metrics}, next((m.step or None for m in metrics), None)


def _lightning_row(connector: Any, metrics: Any, step: Any = None, *_: Any, **__: Any) -> Logged:
    return metrics, connector.trainer.global_step


_LIGHTNING = "trainer.connectors.logger_connector.logger_connector"
_METHODS: list[tuple[str, str, str, Callable[..., Logged]]] = [
    ("tensorboard", "torch.utils.tensorboard.writer", "SummaryWriter.add_scalar", _scalar),
    ("tensorboard", "torch.utils.tensorboard.writer", "SummaryWriter.add_scalars", _scalars),
    ("tensorboard", "tensorboardX.writer", "SummaryWriter.add_scalar", _scalar),
    ("tensorboard", "tensorboardX.writer", "SummaryWriter.add_scalars", _scalars),
    ("wandb", "wandb.sdk.wandb_run", "Run.log", _wandb_row),
    ("wandb", "wandb.sdk.lib.noop_run", "NoopRun.log", _wandb_row),
    ("mlflow", "mlflow.tracking.client", "MlflowClient.log_metric", _mlflow_metric),
    ("mlflow", "mlflow.tracking.client", "MlflowClient.log_batch", _mlflow_batch),
    # For `self.log` with any other logger, or with none.
    (
        "lightning",
        f"lightning.pytorch.{_LIGHTNING}",
        "_LoggerConnector.log_metrics",
        _lightning_row,
    ),
    (
        "lightning",
        f"pytorch_lightning.{_LIGHTNING}",
        "_LoggerConnector.log_metrics",
        _lightning_row,
    ),
]


def watch_loggers(channel: Channel, only: str | None, objective: str | None) -> None:
    def heard(source: str, log: Any, read: Callable[..., Logged]) -> Any:
        @functools.wraps(log)
        def log_and_tell(*arguments: Any, **keywords: Any) -> Any:
            result = log(*arguments, **keywords)
            values, step = read(*arguments, **keywords)
            if metrics := dict(_numbers(values)):
                is_score = objective in metrics
                channel.tell(
                    "logs",
                    wait=is_score,
                    source=source,
                    metrics=metrics,
                    step=dict(_numbers({"": step})).get(""),
                    loop=loop_position() if is_score else None,
                )
            return result

        return log_and_tell

    def patch(source: str, path: str, read: Callable[..., Logged], module: Any) -> None:
        owner, name = path.split(".")
        if log := getattr(getattr(module, owner, None), name, None):
            setattr(getattr(module, owner), name, heard(source, log, read))

    for source, module, path, read in _METHODS:
        if only in (None, source):
            when_imported(module, functools.partial(patch, source, path, read))


def _numbers(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, float]]:
    """The scalars of any library, by dotted name. Images, tables and texts are passed over."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{above}{key}.")
        elif all(size == 1 for size in getattr(value, "shape", ())):
            number = value.item() if hasattr(value, "shape") and hasattr(value, "item") else value
            if isinstance(number, (int, float)) and not isinstance(number, bool):
                yield f"{above}{key}", number if abs(number) < 1e15 else float(number)
