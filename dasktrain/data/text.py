"""The data type `text`: each word becomes its index in the training rows' vocabulary."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dasktrain.data.manifest import FILE, list_files, new_files
from dasktrain.data.source import DataSource, Learned, one_column
from dasktrain.data.tables.files import read_lines
from dasktrain.data.tables.table import Table, plain_name
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import TextData

PADDING, UNKNOWN = "<pad>", "<unk>"
# \w lacks the vowel signs of Indic scripts and other combining marks, which belong to their word.
_WORD = re.compile(r"[\w\u0300-\u036f\u0900-\u0963\u0966-\u0dff]+|[^\w\s]")


class Text(DataSource[TextData]):
    preprocessing_keys = ("max_length", "max_words", "min_count")

    def read(self, path: str) -> Table:
        settings = self.settings
        if settings.is_table(path) and not settings.root:
            return self.read_table(path, [settings.text, settings.target])
        return self._with_texts(list_files(self, path, (".txt",)))

    def new_chunks(
        self, path: str, learned: Sequence[Learned], size: int, kept: Sequence[str]
    ) -> Iterator[Table]:
        is_table = self.locate(path).is_file() or self.settings.is_table(path)
        if is_table and not self.settings.root:
            return self.read_chunks(path, [self.settings.text], size, kept)
        return map(self._with_texts, new_files(self, path, (".txt",), size, kept))

    def _with_texts(self, table: Table) -> Table:
        settings = self.settings
        notes: list[str] = []
        table.columns[plain_name(settings.text)] = [
            "".join(read_lines(Path(file), file, settings.encoding, notes))
            for file in table.column(FILE)
        ]
        more = [f"and so are {len(notes) - 1} more files"] if len(notes) > 1 else []
        return replace(table, notes=(*table.notes, *notes[:1], *more))

    def new_rows(self, rows: Any, learned: Learned) -> Table:
        texts: list[Any] = [rows] if isinstance(rows, (str, Path)) else list(rows)
        if hasattr(rows, "columns") or not all(isinstance(text, str) for text in texts):
            raise InputError("rows must be a list of texts")
        return one_column(plain_name(self.settings.text), texts)

    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]:
        settings, texts = self.settings, table.column(self.settings.text)
        counts, longest = Counter[str](), 1
        for row in train:
            words = _words(texts[row])[: settings.max_length]
            counts.update(words)
            longest = max(longest, len(words))
        common = [
            word for word, n in counts.most_common(settings.max_words) if n >= settings.min_count
        ]
        if not common:
            raise InputError(f"{table.name}: no word comes {settings.min_count} time(s) or more")
        return {"vocabulary": [PADDING, UNKNOWN, *common], "length": longest}

    def encode(self, table: Table, learned: Learned) -> torch.Tensor:
        numbers = {word: number for number, word in enumerate(learned["vocabulary"])}
        encoded = np.zeros((len(table), learned["length"]), dtype=np.int64)
        for row, text in enumerate(table.column(self.settings.text)):
            words = _words(text)[: learned["length"]]
            encoded[row, : len(words)] = [numbers.get(word, numbers[UNKNOWN]) for word in words]
        return torch.from_numpy(encoded)

    def describe(self, learned: Learned) -> list[str]:
        words, length = len(learned["vocabulary"]) - 2, learned["length"]
        return [f"the vocabulary has {words} words; texts are padded or cut to {length}"]


def read_vectors(
    path: Path, name: str, vocabulary: Sequence[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Read a GloVe file. Returns the indices of the `vocabulary` words in it, and their vectors."""
    positions = {word: position for position, word in enumerate(vocabulary) if position}
    found: dict[int, list[float]] = {}
    size = 0
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            parts = line.rstrip().replace("\t", " ").split(" ")
            counts_only = number == 1 and len(parts) == 2 and "".join(parts).isdecimal()
            if counts_only or not line.strip():  # word2vec and fastText start with two counts
                continue
            size = size or len(parts) - 1
            try:
                if not size or len(parts) <= size:
                    raise ValueError
                # A few of GloVe's own words have spaces in them.
                if len(parts) > size + 1 and not _is_number(parts[1]):
                    continue
                if (position := positions.get(parts[0].lower())) and position not in found:
                    found[position] = [float(part) for part in parts[1:]]
                    if len(found[position]) != size or not np.isfinite(found[position]).all():
                        raise ValueError
            except ValueError:
                expected = f"a word and {size or 'its'} numbers"
                raise InputError(
                    f"{name}:{number}: expected {expected}, with spaces between"
                ) from None
    if not found:
        raise InputError(f"{name} has no word of the vocabulary, so data.vectors has no effect")
    return torch.tensor(list(found)), torch.tensor(list(found.values()))


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", text) is not None


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text).lower())
