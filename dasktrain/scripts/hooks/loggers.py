"""Copying the scalars that a script logs to the runner. The script's own logging is unchanged."""

from __future__ import annotations

import functools

from ...isolation.patches.patching import when_imported, wrap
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


_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_SUMMARY_WRITER = {"add_scalar": _scalar, "add_scalars": _scalars}
_MLFLOW_CLIENT: dict[str, Any] = {"log_metric": _mlflow_metric, "log_batch": _mlflow_batch}
_LIGHTNING_CONNECTOR = {"log_metrics": _lightning_row}
_LOGGERS: list[tuple[str, str, str, Mapping[str, Callable[..., Logged]]]] = [
    ("tensorboard", "torch.utils.tensorboard.writer", "SummaryWriter", _SUMMARY_WRITER),
    ("tensorboard", "tensorboardX.writer", "SummaryWriter", _SUMMARY_WRITER),
    ("wandb", "wandb.sdk.wandb_run", "Run", {"log": _wandb_row}),
    ("wandb", "wandb.sdk.lib.noop_run", "NoopRun", {"log": _wandb_row}),
    ("mlflow", "mlflow.tracking.client", "MlflowClient", _MLFLOW_CLIENT),
    # Lightning's connector sees `self.log` with any other logger, or with none.
    ("lightning", f"lightning.pytorch.{_CONNECTOR}", "_LoggerConnector", _LIGHTNING_CONNECTOR),
    ("lightning", f"pytorch_lightning.{_CONNECTOR}", "_LoggerConnector", _LIGHTNING_CONNECTOR),
]
"""Each logger's name, module and class, and a reader of the arguments of each logging method."""


def watch_loggers(channel: Channel, only: str | None, objective: str | None) -> None:
    """Wrap the loggers' methods, since their files do not show when a scalar was logged."""

    def log_and_tell(source: str, read: Any, log: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = log(*args, **kwargs)
        values, step = read(*args, **kwargs)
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

    def patch(source: str, owner: str, readers: Mapping[str, Any], module: Any) -> None:
        for name, read in readers.items():
            wrap(getattr(module, owner, None), name, functools.partial(log_and_tell, source, read))

    for source, module, owner, readers in _LOGGERS:
        if only in (None, source):
            when_imported(module, functools.partial(patch, source, owner, readers))


def _numbers(values: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, float]]:
    """The scalars among logged values, by dotted name. Images, tables and texts are skipped."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _numbers(value, f"{above}{key}.")
        elif all(size == 1 for size in getattr(value, "shape", ())):
            number = value.item() if hasattr(value, "shape") and hasattr(value, "item") else value
            if isinstance(number, (int, float)) and not isinstance(number, bool):
                yield f"{above}{key}", number if abs(number) < 1e15 else float(number)
