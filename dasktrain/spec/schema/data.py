"""The arguments of the built-in data types and models, and the paths that they name."""

from __future__ import annotations

import codecs
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from dasktrain.errors import SettingError
from dasktrain.spec.schema.settings import (
    Component,
    Count,
    Settings,
    Text,
    explain,
    is_reference,
    must_be,
    refuse,
    suggest,
)

Stratify = Annotated[
    bool | Literal["auto"],
    must_be("true, false or auto", lambda value: isinstance(value, bool) or value == "auto"),
]
"""The type of `stratify`. `auto` stratifies classification data when it can, and never fails."""

Column = Annotated[Text, BeforeValidator(lambda x: str(x) if type(x) is int else x)]
"""A column's name. In a table without a header, columns are named by their index."""
Cell = Annotated[str, BeforeValidator(lambda x: str(x) if type(x) in (int, float) else x)]
_TAB_BY_NAME = BeforeValidator(lambda sep: "\t" if sep in ("tab", "\\t") else sep)
_SQUARE = BeforeValidator(lambda size: [size, size] if isinstance(size, int) else size)

READING_KEYS = ("sep", "decimal", "encoding", "header", "quoting", "missing", "drop_unnamed")
"""The data keys that describe a table's file format, as opposed to what is learned from it."""
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")


class BuiltinData(Settings):
    """The arguments of every built-in data type: paths, the target, and how a table is read."""

    path: Text
    splits: dict[str, Text] = Field(default_factory=dict)
    test_split: Annotated[float, Field(gt=0, lt=1)] | None = None
    stratify: Stratify = False
    group: Column | None = None
    target: Column = "label"
    task: Literal["classification", "regression"] | None = None
    drop_unlabelled: bool = False
    sep: Annotated[str, Field(min_length=1, max_length=1), _TAB_BY_NAME] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header: bool | Annotated[list[Column], Field(min_length=1)] = True
    quoting: bool | None = None
    """Whether cells may be quoted. `None` allows it, but rejects quotes that seem to merge rows."""
    missing: list[Cell] | None = None
    drop_unnamed: bool = False

    def paths(self) -> list[tuple[str, str]]:
        """A (key, path) pair for every file and folder that is read."""
        return [("path", self.path), *((f"splits.{name}", at) for name, at in self.splits.items())]

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(name or "utf-8")  # refuses codecs that are not for text, such as hex
            return name and codecs.lookup(name).name
        except LookupError:
            raise refuse(f'unknown encoding "{name}"; try utf-8, utf-16 or cp1252') from None

    @model_validator(mode="after")
    def _each_split_once(self) -> Self:
        if "train" in self.splits:
            raise refuse("the training rows are those of data.path", "splits", "train")
        if self.test_split and "test" in self.splits:
            raise refuse("has no effect with splits.test; remove one of them", "test_split")
        if self.stratify is True and "val" in self.splits and not self.test_split:
            raise refuse("has no effect, as no rows are held out; remove it", "stratify")
        return self


class CsvData(BuiltinData):
    target: Column
    ignore: list[Column] = Field(default_factory=list)
    categorical: list[Column] = Field(default_factory=list)
    dates: list[Column] | dict[Column, Text] = Field(default_factory=list)
    drop_ids: bool = False
    expand_lists: bool = False

    @property
    def date_formats(self) -> Mapping[str, str | None]:
        """The `strptime` format of each date column, where `None` stands for ISO 8601."""
        listed = self.dates if isinstance(self.dates, dict) else dict.fromkeys(self.dates, "iso")
        return {name: None if form == "iso" else form for name, form in listed.items()}


class FileData(BuiltinData):
    """Data whose samples may be files, either in one folder per class or listed in a table."""

    root: Text | None = None

    def is_table(self, path: str) -> bool:
        return re.sub(r"\.(gz|bz2|xz)$", "", path.lower()).endswith(_TABLE_SUFFIXES)

    def root_of(self, manifest: str) -> str | None:
        """The folder of the files that the table `manifest` lists, or `None` if it lists none."""
        return self.root

    def paths(self) -> list[tuple[str, str]]:
        named = super().paths()
        roots = {self.root_of(path): key for key, path in named if self.is_table(path)}
        return named + [("root" if self.root else key, at) for at, key in roots.items() if at]

    @model_validator(mode="after")
    def _table_keys_need_a_table(self) -> Self:
        if not any(self.is_table(path) for path in (self.path, *self.splits.values())):
            read = [] if isinstance(self, ImagesData) else ["encoding"]
            for key in ("root", "target", "text", "drop_unlabelled", "group", *READING_KEYS):
                field = type(self).model_fields.get(key)
                if field and key not in read and getattr(self, key) != field.default:
                    suffixes = ", ".join(_TABLE_SUFFIXES)
                    raise refuse(f"has no effect on class folders; a table ends in {suffixes}", key)
        return self


class ImagesData(FileData):
    size: Annotated[list[Count], Field(min_length=2, max_length=2), _SQUARE] | None = None
    channels: Literal[1, 3] | None = None

    def root_of(self, manifest: str) -> str | None:
        return self.root or posixpath.dirname(posixpath.normpath(manifest)) or None

    @model_validator(mode="after")
    def _root_is_not_the_project(self) -> Self:
        for path in (self.path, *self.splits.values()):
            if self.is_table(path) and not self.root_of(path):
                raise refuse(f"add root: the folder that holds the images of {path}")
        return self


class TextData(FileData):
    text: Column = "text"
    max_length: Count = 256
    max_words: Count = 30_000
    min_count: Count = 1
    vectors: Text | None = None

    def paths(self) -> list[tuple[str, str]]:
        return super().paths() + ([("vectors", self.vectors)] if self.vectors else [])

    @model_validator(mode="after")
    def _column_or_files(self) -> Self:
        if self.root and self.text != "text":
            raise refuse('has no effect with root, which reads the column "file"', "text")
        return self


class BuiltinModel(Settings):
    """The arguments of every built-in model."""

    width: Count = 128
    depth: Count = 2
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0


class MlpModel(BuiltinModel):
    depth: Annotated[int, Field(ge=0)] = 2


class CnnModel(BuiltinModel):
    width: Count = 32


class LstmModel(BuiltinModel):
    depth: Count = 1
    embedding_dim: Count | None = None
    bidirectional: bool = True


DATA_TYPES: dict[str, type[BuiltinData]] = {"csv": CsvData, "images": ImagesData, "text": TextData}
MODELS: dict[str, type[BuiltinModel]] = {"mlp": MlpModel, "cnn": CnnModel, "lstm": LstmModel}
_MODELS_FOR = {"csv": ("mlp",), "images": ("cnn", "mlp"), "text": ("lstm",)}

_S = TypeVar("_S", bound=Settings)


def builtin_data(data: str | Mapping[str, Any]) -> BuiltinData | None:
    """The arguments of a built-in data type, or `None` for the user's own data."""
    return _builtin("data", data, DATA_TYPES)


def builtin_model(model: str | Mapping[str, Any]) -> BuiltinModel | None:
    """The arguments of a built-in model, or `None` for the user's own."""
    return _builtin("model", model, MODELS)


def data_paths(data: str | Mapping[str, Any]) -> list[tuple[str, str]]:
    """The dotted key and the path, as written, of each file or folder that built-in data reads."""
    settings = builtin_data(data)
    return [(f"data.{key}", path) for key, path in settings.paths()] if settings else []


def check_builtin(desc: Mapping[str, Any]) -> None:
    """Raise `SettingError` for an unknown built-in model or data type, or for a wrong argument.

    A built-in model that cannot read the built-in data type is rejected too.
    """
    data = builtin_data(desc["data"]) if "data" in desc else None
    model = builtin_model(desc["model"]) if "model" in desc else None
    if data and model:
        data_type, model_type = (Component.model_validate(desc[k]).type for k in ("data", "model"))
        if model_type not in _MODELS_FOR[data_type]:
            fitting = " or ".join(_MODELS_FOR[data_type])
            raise SettingError("model", f"{model_type} cannot read {data_type} data; use {fitting}")


def _builtin(key: str, value: Any, known: Mapping[str, type[_S]]) -> _S | None:
    component = _validated(key, Component, value)
    if is_reference(component.type):
        return None
    if component.type not in known:
        module, _, attribute = component.type.rpartition(".")
        raise SettingError(
            key if isinstance(value, str) else f"{key}.type",
            f'"{component.type}" is neither built in nor module:attribute; '
            + (f'did you mean "{module}:{attribute}"?' if module else suggest(attribute, known)),
        )
    return _validated(key, known[component.type], component.arguments)


def _validated(key: str, settings: type[_S], value: Any) -> _S:
    try:
        return settings.model_validate(value)
    except ValidationError as error:
        path, problem = next(explain(error, value))
        raise SettingError(".".join(map(str, (key, *path))), problem) from None
