"""What one rank has logged in the epoch so far, which Lightning's checkpoints leave out."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from dasktrain.lightning.private_names import _Metadata, _ResultMetric, _Sync

_SUMS = ("value", "cumulated_batch_size")


def state_of(trainer: Trainer) -> dict[str, Any]:
    results = trainer.fit_loop.epoch_loop._results
    state = {
        "latest": dict(trainer._logger_connector._callback_metrics),
        "torchmetrics": {
            name: {**module.metric_state, "_update_count": module.update_count}
            for name, module in trainer.lightning_module.named_modules()
            if isinstance(module, Metric)
        },
        "results": {
            key: _result_state(result)
            for key, result in results.valid_items()
            if result.meta.sync.group is None  # a process group cannot be saved
        },
    }
    return move_data_to_device(state, "cpu")  # type: ignore[no-any-return]


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    state = move_data_to_device(state, trainer.strategy.root_device)
    trainer._logger_connector._callback_metrics.update(state["latest"])
    modules = dict(trainer.lightning_module.named_modules())
    for name in state["torchmetrics"].keys() & modules.keys():
        for attribute, value in {**state["torchmetrics"][name], "_computed": None}.items():
            # Copied, because the members of a MetricCollection may have shared their state.
            setattr(modules[name], attribute, copy.deepcopy(value))
    for key, saved in state["results"].items():
        meta = _Metadata(**saved["meta"])
        meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
        result = _ResultMetric(meta, is_tensor=bool(saved["sums"]))
        if not result.is_tensor:
            if meta.metric_attribute not in modules:
                continue  # the metric is outside the module, so its state was not saved
            result.value = modules[meta.metric_attribute]
        result.to(trainer.strategy.root_device)
        vars(result).update(saved["sums"], _update_count=1)
        trainer.fit_loop.epoch_loop._results[key] = result


def _result_state(result: _ResultMetric) -> dict[str, Any]:
    meta = {each.name: getattr(result.meta, each.name) for each in dataclasses.fields(result.meta)}
    sync = meta.pop("_sync")  # `_sync` holds the strategy, which cannot be saved
    names = [name for name in _SUMS if result.is_tensor and hasattr(result, name)]
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "sums": {name: getattr(result, name).detach() for name in names},
    }
