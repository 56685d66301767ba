"""A fingerprint of a model's training rows, which stops them from being scored as held out."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dasktrain.data.splits import Arrays, Data, Split
from dasktrain.errors import TrialError

_SAMPLE = 128
_TOLERATED_SHARE = 0.1
"""The fraction of their rows that two independent data sets may have in common."""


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


def refuse_trained_rows(data: Data, evidence: Mapping[str, Any], *, is_same_data: bool) -> None:
    """Raise `TrialError` if a held-out split has rows that `evidence` shows were trained on.

    Splits that the user chose are not checked: files under `data.splits`, and the splits of custom
    data that differs from the parent's.
    """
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
    """Whether the data has none of the fingerprinted rows, so that indices are meaningless."""
    sample = evidence["sample"]
    return bool(sample) and not np.isin(sample, _hashes(Split(split.source))).any()


def _has_sampled_rows(split: Split, evidence: Mapping[str, Any], is_same_data: bool) -> bool:
    """Whether the split has clearly more fingerprinted rows than chance would explain."""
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
