"""The private names of Lightning that the callback relies on, and the check that they exist."""

from __future__ import annotations

import operator

import lightning

from dasktrain.errors import TrialError

_REFUSAL = (
    f"the TrialCallback does not work with lightning {lightning.__version__}: {{}}; "
    "install lightning 2.6, or run the script as a command with its own checkpoint"
)

try:
    from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
    from lightning.fabric.utilities.types import _Stateful
    from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
    from lightning.pytorch.trainer.connectors.logger_connector.result import (
        _Metadata,
        _ResultMetric,
        _Sync,
    )
except ImportError as error:
    raise TrialError(_REFUSAL.format(error)) from None

__all__ = [
    "_DataLoaderIterDataFetcher",
    "_Metadata",
    "_ResultMetric",
    "_Stateful",
    "_Sync",
    "_collect_rng_states",
    "_set_rng_states",
]

_TRAINER_ATTRIBUTES = {
    "_checkpoint_connector": ("_loaded_checkpoint", "_restore_modules_and_callbacks"),
    "_logger_connector": ("_callback_metrics", "_first_loop_iter"),
    "fit_loop": (
        *("_combined_loader", "_data_fetcher", "_load_combined_loader_states"),
        *("_resuming_from_checkpoint", "on_iteration_done", "on_run_end", "on_run_start"),
    ),
    "fit_loop.epoch_loop": ("_results", "_should_check_val_fx", "advance", "on_advance_end"),
    "fit_loop.epoch_loop.val_loop": ("on_run_start",),
}
"""The attributes that the callback reads or wraps, except those that exist only in training."""


def check_trainer(trainer: lightning.Trainer) -> None:
    """Refuse a version of Lightning now, which would otherwise fail at a checkpoint or a resume."""
    paths = [f"{part}.{name}" for part, names in _TRAINER_ATTRIBUTES.items() for name in names]
    try:
        operator.attrgetter("_run_sanity_check", *paths)(trainer)
    except AttributeError as error:
        raise TrialError(_REFUSAL.format(error)) from None
