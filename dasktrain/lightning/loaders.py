"""How far the training loaders are within an epoch, which Lightning neither saves nor restores.

A loader is restored by drawing its batches again. The batches are the same if the RNG states are
the same wherever the loader may shuffle, so the states are recorded at those moments.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer

from dasktrain.errors import TrialError
from dasktrain.lightning.private_names import (
    _collect_rng_states,
    _DataLoaderIterDataFetcher,
    _set_rng_states,
    _Stateful,
)


class Loaders:
    """One rank's training loaders. `saved` is the `state()` to resume from."""

    def __init__(self, trainer: Trainer, saved: dict[str, Any] | None) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._saved = saved
        self._moments: dict[str, dict[str, Any]] = {}
        """The RNG states from before the epoch's hooks, and from before its iterator was made."""
        self._first_draws: dict[int, tuple[int, dict[str, Any]]] = {}
        """For each loader, the batch at which it last started, and the RNG states before that."""
        self._has_own_iterator = False
        """Whether this epoch has made a new iterator. The first reuses that of `setup_data`."""

    def state(self) -> dict[str, Any]:
        fetcher, iterator = self._loop._data_fetcher, self._iterator
        return {
            "generators": self._generator_states(),
            "moments": self._moments,
            "first_draws": self._first_draws,
            "has_own_iterator": self._has_own_iterator,
            "drawn": iterator._idx,
            "consumed": getattr(iterator, "_consumed", []),
            "fetched": fetcher.fetched,
            "own": self._loop._combined_loader._state_dicts(),
            "ahead": getattr(fetcher, "batches", []),  # one batch, if the length is unknown
        }

    def note(self, moment: str) -> None:
        """Record the RNG states at `moment`. On a resume, first restore the recorded ones."""
        if self._saved and moment in self._saved["moments"]:
            self._set_generators(self._saved["moments"][moment])
        self._moments[moment] = self._generator_states()

    def begin_epoch(self, make_iterator: Callable[[], None]) -> None:
        loop = self._loop
        if self._saved:  # while this is set, Lightning keeps the iterator that it has
            loop._resuming_from_checkpoint = not self._saved["has_own_iterator"]
        is_kept = loop.is_resuming or loop.epoch_loop.restarting
        self._has_own_iterator = self._trainer.current_epoch > 0 and not is_kept
        if self._has_own_iterator:
            self.note("iterator")
        self._first_draws = {}
        make_iterator()

    def draw(self, draw_and_train: Callable[[], None]) -> None:
        """Call `draw_and_train` for one batch, and record the RNG states if a loader reshuffles."""
        iterator, is_first = self._iterator, not self._first_draws
        if not is_first and len(iterator.iterators) == 1:
            draw_and_train()
            return
        before, earlier = (iterator._idx, self._generator_states()), list(iterator.iterators)
        draw_and_train()
        for number, each in enumerate(iterator.iterators):
            if is_first or each is not earlier[number]:
                self._first_draws[number] = before

    def skip_trained_batches(self) -> None:
        assert self._saved is not None
        saved, fetcher, iterator = self._saved, self._loop._data_fetcher, self._iterator
        if all(isinstance(loader, _Stateful) for loader in iterator.iterables):
            return
        generators = dict(saved["first_draws"].values())
        while iterator._idx < saved["drawn"]:
            if iterator._idx in generators:
                self._set_generators(generators[iterator._idx])
            source = next(fetcher) if isinstance(fetcher, _DataLoaderIterDataFetcher) else fetcher
            drawn = iterator._idx
            if next(source, None) is None or iterator._idx == drawn:
                raise TrialError(
                    f"the training loader ends after {drawn} batches, but the trial's checkpoint "
                    f"has read {saved['drawn']}; it must give the same data after a resume"
                )

    def finish_restoring(self) -> None:
        assert self._saved is not None
        saved, self._saved = self._saved, None
        fetcher, iterator = self._loop._data_fetcher, self._iterator
        self.load_own_states(saved["own"])
        fetcher.batches, iterator._consumed = saved["ahead"], saved["consumed"]
        fetcher.fetched, iterator._idx = saved["fetched"], saved["drawn"]
        self._first_draws = saved["first_draws"]
        self._set_generators(saved["generators"])

    def load_own_states(self, states: list[dict[str, Any]]) -> None:
        """Restore the loaders that have a `state_dict`, and give each a new iterator."""
        self._loop._combined_loader._load_state_dicts(states)
        for number, loader in enumerate(self._iterator.iterables if states else ()):
            if isinstance(loader, _Stateful):
                self._iterator.iterators[number] = iter(loader)  # type: ignore[call-overload]

    @property
    def _iterator(self) -> Any:
        return self._loop._combined_loader._iterator

    def _own_generators(self) -> list[torch.Generator]:
        owners = []
        for loader in self._loop._combined_loader.flattened:
            batches = getattr(loader, "batch_sampler", None)
            owners += [loader, batches, *(getattr(x, "sampler", None) for x in (loader, batches))]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _generator_states(self) -> dict[str, Any]:
        device = self._trainer.strategy.root_device
        return {
            "global": _collect_rng_states(include_cuda=False),
            "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
            "own": [generator.get_state() for generator in self._own_generators()],
        }

    def _set_generators(self, states: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        _set_rng_states(states["global"])
        if states["cuda"] is not None and device.type == "cuda":
            torch.cuda.set_rng_state(states["cuda"], device)
        for generator, state in zip(self._own_generators(), states["own"], strict=False):
            generator.set_state(state)
