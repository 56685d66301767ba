"""A trial's data: loaded once for each runner, and divided into stages and splits.

A model keeps a fingerprint of its training rows, so that no later step scores them as held out.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dasktrain.data.holdout import UNUSED_VAL, Fold, hold_out_val
from dasktrain.data.splits import Arrays, Data, Split, as_split, as_stages
from dasktrain.errors import TrialError
from dasktrain.seeds import seed_all
from dasktrain.spec.schema.data import Stratify, builtin_data
from dasktrain.spec.schema.settings import Component, suggest
from dasktrain.spec.schema.trainer import EVERY_SPLIT, Trainer
from dasktrain.training.components import find_reference, parameters_of
from dasktrain.training.job import DEFAULT_OBJECTIVES, Job
from dasktrain.training.scoring.goals import all_goals, implied_task, is_validated

DEFAULT_VAL_SPLIT = 0.2
_SAMPLE = 128
_TOLERATED_SHARE = 0.1
"""The fraction of their rows that two independent data sets may have in common."""


def load_data(
    job: Job, cache: dict[str, Any], inherited: Mapping[str, Any], *, evaluate: bool
) -> Data:
    """Load the trial's data, or take it from the runner's `cache`, and hold out `val` if needed.

    `inherited` is the parent's `model.json` if the trial starts from its weights, else empty.
    """
    share = job.trainer.val_split or inherited.get("val_split")
    if evaluate and inherited:
        _check_same_rows(job, inherited)
    elif not share:
        share = val_share(job.trainer, job.objectives)
    if fold := job.fold:
        share = None
    stratify = job.trainer.stratify is True or inherited.get("stratify") or job.trainer.stratify
    settings = builtin_data(job.desc["data"])
    key = [job.desc["data"], job.data_seed]
    if settings:
        task, learned = implied_task(job.trainer, job.objectives), inherited.get("preprocessing")
        key += [share, fold, stratify, task, learned, evaluate]
    cache_key = json.dumps(key, sort_keys=True)
    if cache.get("data_key") != cache_key:
        # The cache holds one data set. Free the old one before loading, since two may not fit in
        # memory.
        cache.update(data_key=None, data=None, divided=(None, None))
        if settings:
            from dasktrain.training.loading.builtin import load_builtin

            data = load_builtin(
                job, settings, share, task, learned, stratify=stratify, evaluate=evaluate
            )
        else:
            data = load_custom(job.desc, job.data_seed)
        cache.update(data_key=cache_key, data=data)
    data = cache["data"]
    assert isinstance(data, Data)
    if not evaluate:
        _check_settings_apply(job.trainer, data, has_folds=fold is not None)
    val = fold or (None if "val" in data.others else share)
    if settings or not val:
        return data
    if (group := job.assignment.parent_group) and not (fold and fold.group):
        raise TrialError(
            f'holding out val would split the groups of "{group}", which the parent\'s '
            "folds kept whole; give this step the same folds, or the data a val split, or train "
            "on all rows with objectives: {train_loss: min} and no val_split"
        )
    if cache["divided"][0] != (val, stratify):
        cache["divided"] = ((val, stratify), _with_val(data, val, job.data_seed, stratify=stratify))
    divided: Data = cache["divided"][1]
    return divided


def _with_val(data: Data, val: Fold | float, data_seed: int, *, stratify: Stratify) -> Data:
    sides = [hold_out_val(split, val, data_seed, stratify=stratify) for split in data.train]
    if isinstance(val, Fold):
        notes = [f"val is fold {val.number} of the training rows"]
        notes += [UNUSED_VAL] if "val" in data.others else []
    else:
        notes = [f"val is {val:.0%} of the training rows"]
    return replace(
        data,
        train=[train for train, _ in sides],
        held_out=[held_out for _, held_out in sides],
        others={name: split for name, split in data.others.items() if name != "val"},
        val_split=None if isinstance(val, Fold) else val,
        stratified=stratify,
        notes=tuple(notes),
        # Facts measured on one fold's training rows must not leak into another fold.
        measured={} if isinstance(val, Fold) else data.measured,
    )


def held_out_rows(
    desc: Mapping[str, Any], about: Mapping[str, Any], locate: Callable[[str], Path]
) -> dict[str, list[Any]]:
    """By split, the rows that were held out from a model with this desc and `model.json`."""
    if settings := builtin_data(desc["data"]):
        from dasktrain.training.loading.builtin import held_out_of

        return held_out_of(settings, about, locate)
    data, stratify = load_custom(desc, about["data_seed"]), about.get("stratify", False)
    if "val" in data.others:
        return {}
    val = _with_val(data, about["val_split"], about["data_seed"], stratify=stratify).held_out[-1]
    return {} if val.rows is None else {"val": val.rows.tolist()}


def inherited_from_desc(job: Job) -> dict[str, Any]:
    """A substitute for `model.json`, for a parent that has only weights and a desc.

    It has no preprocessing, which must be learned again from the same rows. So built-in data is
    refused if its settings or its division into splits differ from the parent's.
    """
    desc = job.parent_desc
    trainer = Trainer.model_validate(desc.get("trainer") or {})
    share = val_share(trainer, DEFAULT_OBJECTIVES)
    seed = desc.get("data_seed", job.data_seed)
    own_data, parent_data = builtin_data(job.desc["data"]), builtin_data(desc["data"])
    if own_data and parent_data:
        pairs = {
            **{f"data.{key}": (value, getattr(parent_data, key, None)) for key, value in own_data},
            "data.splits.val": ("val" in own_data.splits, "val" in parent_data.splits),
            "data_seed": (job.data_seed, seed),
            "trainer.val_split": (job.trainer.val_split or share, share),
            "trainer.stratify": (job.trainer.stratify or trainer.stratify, trainer.stratify),
        }
        for key, (value, before) in pairs.items():
            if value != before and key != "data.splits":
                raise TrialError(
                    f"{key} differs from the parent's, whose preprocessing was not copied with its "
                    "weights; let models_folder name the step's folder within its run"
                )
    return {
        "data": desc["data"],
        "data_seed": seed,
        "val_split": share,
        "stratify": trainer.stratify,
    }


def val_share(trainer: Trainer, objectives: Mapping[str, str]) -> float | None:
    """The fraction to hold out: `val_split`, or a default if a `val_*` metric is watched."""
    needed = any(goal.metric.startswith("val_") for goal in all_goals(trainer, objectives))
    return trainer.val_split or (DEFAULT_VAL_SPLIT if needed else None)


def validated_splits(data: Data, stage: int) -> dict[str, Split]:
    return {name: split for name, split in data.scored(stage).items() if is_validated(name)}


def load_custom(desc: Mapping[str, Any], data_seed: int) -> Data:
    component = Component.model_validate(desc["data"])
    make, arguments = find_reference("data", component.type), component.arguments
    if "data_seed" in (parameters_of(make) or ()):
        arguments.setdefault("data_seed", data_seed)
    seed_all(data_seed)
    splits = make(**arguments)
    if not isinstance(splits, Mapping) or not all(isinstance(name, str) for name in splits):
        raise TrialError(
            f"data: {component.type} returned a {type(splits).__name__}; it must return a "
            'mapping from split names, such as {"train": ..., "val": ...}'
        )
    return Data(
        train=as_stages(splits["train"]) if "train" in splits else [],
        others={name: as_split(name, each) for name, each in splits.items() if name != "train"},
    )


def _is_same_data(job: Job, inherited: Mapping[str, Any]) -> bool:
    """Whether the trial names the same data source as its parent, whatever it holds now."""
    own_data, parent_data = builtin_data(job.desc["data"]), builtin_data(inherited["data"])
    if own_data and parent_data:
        return own_data.path == parent_data.path
    return bool(job.desc["data"] == inherited["data"])


def _check_same_rows(job: Job, inherited: Mapping[str, Any]) -> None:
    """Refuse a new split of the parent's data, which would score the weights on training rows."""
    if not _is_same_data(job, inherited):
        return
    own_data, parent_data = builtin_data(job.desc["data"]), builtin_data(inherited["data"])
    shares: dict[str, tuple[Any, Any]] = {}
    if own_data and parent_data:
        shares = {
            "data.test_split": (own_data.test_split, parent_data.test_split),
            "data.stratify": (own_data.stratify, parent_data.stratify),
            "data.group": (own_data.group, parent_data.group),
        }
    if job.trainer.val_split and not job.fold:
        shares["trainer.val_split"] = (job.trainer.val_split, inherited["val_split"])
    if job.trainer.stratify is True:
        shares["trainer.stratify"] = (True, inherited.get("stratify", False))
    if (
        any(share not in (None, False, "auto") for share, _ in shares.values())
        or inherited["val_split"]
        or job.fold
    ):
        shares["data_seed"] = (job.data_seed, inherited["data_seed"])
    for key, (value, before) in shares.items():
        if value != before:
            before = "none" if before is None or before is False else before
            raise TrialError(
                f"{key} is {value}, but the weights were trained with {before}, "
                "so they would be scored on training rows; use one value for both steps"
            )


def _check_settings_apply(trainer: Trainer, data: Data, *, has_folds: bool) -> None:
    """Refuse settings that this data would leave without an effect."""
    if not data.train:
        raise TrialError(f'data: there is no split "train", only: {", ".join(data.others)}')
    for key in () if has_folds else ("val_split", "stratify"):
        is_set = getattr(trainer, key) not in (None, False, "auto")
        if is_set and "val" in data.others and not data.val_split:
            raise TrialError(f"trainer.{key} has no effect, as the data has a val split; remove it")
    if trainer.scale_targets and not data.facts.get("target_std"):
        raise TrialError("trainer.scale_targets has no effect, as the target is a class")
    if trainer.stages and len(data.train) not in (1, len(trainer.stages)):
        raise TrialError(
            f"trainer.stages has {len(trainer.stages)} entries, "
            f"but the data's train lists {len(data.train)} data sets"
        )
    known = {"train", "val", *data.others, *data.declared_splits}
    for stage in trainer.by_stage():
        for key in ("loader", "transform", "target_transform"):
            for name in getattr(stage, key).keys() - known - {EVERY_SPLIT}:
                problem = f"the data has no such split; {suggest(name, known)}"
                raise TrialError(f"trainer.{key}.{name}: {problem}")


def evidence_of(data: Data) -> dict[str, Any]:
    """Fingerprint the training rows: their indices, and hashes of a sample of the unique ones."""
    train = data.train[-1]
    splits = [*data.train, *data.held_out, *data.others.values()]
    every = [Split(train.source)] if data.preprocessing else splits
    values, counts = np.unique(np.concatenate([*map(_hashes, every)]), return_counts=True)
    unique = np.intersect1d(values[counts == 1], _hashes(train))
    is_trained = np.bincount([] if train.rows is None else train.rows.numpy()) > 0
    return {
        "positions": base64.b64encode(zlib.compress(np.packbits(is_trained).tobytes())).decode(),
        "sample": unique[:_SAMPLE].tolist(),
        "unique": len(unique),
        # The Good-Turing estimate of how often a new row equals one that was seen once.
        "chance": float(2 * (counts == 2).sum() / max(1, counts.sum())),
    }


def refuse_trained_rows(job: Job, data: Data, inherited: Mapping[str, Any]) -> None:
    """Raise `TrialError` if a held-out split has rows that the parent was trained on.

    Splits that the user chose are not checked: files under `data.splits`, and the splits of custom
    data that differs from the parent's.
    """
    evidence, is_same_data = inherited["trained_rows"], _is_same_data(job, inherited)
    packed = np.frombuffer(zlib.decompress(base64.b64decode(evidence["positions"])), np.uint8)
    positions = np.flatnonzero(np.unpackbits(packed))
    for name, split in data.scored(len(data.train)).items():
        is_divided = bool(data.train) and split.source is data.train[-1].source
        if not (is_divided or (is_same_data and not data.preprocessing)):
            continue
        is_by_position = is_same_data and is_divided and split.rows is not None
        has_trained_rows = _has_sampled_rows(split, evidence, is_same_data) or (
            is_by_position
            and np.isin(np.asarray(split.rows), positions).any()
            and not _is_replaced(split, evidence)
        )
        if has_trained_rows:
            fix = "name new rows under data.splits" if data.preprocessing else "give it new rows"
            raise TrialError(
                f"{name} would have rows that the weights were trained on, as the data or its "
                f"division differs from the parent's; train the parent again on this data, or {fix}"
            )


def _is_replaced(split: Split, evidence: Mapping[str, Any]) -> bool:
    """Whether the data has none of the parent's sampled rows, so row indices cannot be compared."""
    sample = evidence["sample"]
    return bool(sample) and not np.isin(sample, _hashes(Split(split.source))).any()


def _has_sampled_rows(split: Split, evidence: Mapping[str, Any], is_same_data: bool) -> bool:
    """Whether the split has clearly more of the parent's training rows than chance explains."""
    if not (sample := evidence["sample"]):
        return False
    hashes = _hashes(split)
    if_all_trained = len(hashes) * len(sample) / evidence["unique"]
    share = max(_TOLERATED_SHARE, 3 * evidence["chance"])
    noise = 0 if is_same_data and not evidence["chance"] else 3
    return bool(np.isin(sample, hashes).sum() > share * if_all_trained + noise)


def _hashes(split: Split) -> Any:
    """A hash of each row of the split. Empty unless the rows are tensors in memory."""
    hashes = split.source.hashes if isinstance(split.source, Arrays) else np.zeros(0, np.uint32)
    return hashes if split.rows is None or not len(hashes) else hashes[split.rows.numpy()]
