"""The data type `images`: image files resized to one size, with values from 0 to 1."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from dasktrain.data.manifest import FILE, list_files, new_files
from dasktrain.data.source import DataSource, Learned, one_column
from dasktrain.data.tables.table import Table
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import ImagesData

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_LONGEST_DEFAULT_SIDE = 128


class Images(DataSource[ImagesData]):
    preprocessing_keys = ("size", "channels")
    pixels = True

    def read(self, path: str) -> Table:
        return list_files(self, path, _SUFFIXES)

    def new_rows(self, rows: Any, learned: Learned) -> Table:
        paths = [rows] if isinstance(rows, (str, os.PathLike)) else list(rows)
        if not all(isinstance(path, (str, os.PathLike)) for path in paths):
            raise InputError("rows must be a list of the paths of images")
        return one_column(FILE, [os.fspath(path) for path in paths])

    def new_chunks(
        self, path: str, learned: Sequence[Learned], size: int, kept: Sequence[str]
    ) -> Iterator[Table]:
        return new_files(self, path, _SUFFIXES, size, kept)

    def learn(self, table: Table, train: Sequence[int]) -> dict[str, Any]:
        size, channels = self.settings.size, self.settings.channels
        if not (size and channels):
            files, sizes, modes = table.column(FILE), Counter[tuple[int, int]](), set()
            for row in train:
                with _open(files[row]) as image:
                    sizes[image.height, image.width] += 1
                    modes.add(image.mode)
            commonest = sizes.most_common(1)[0][0]
            shrink = min(1.0, _LONGEST_DEFAULT_SIDE / max(commonest))
            size = size or [max(1, round(side * shrink)) for side in commonest]
            grey = all(Image.getmodebase(mode) == "L" and mode != "P" for mode in modes)
            channels = channels or (1 if grey else 3)
        return {"size": size, "channels": channels}

    def encode(self, table: Table, learned: Learned) -> torch.Tensor:
        (height, width), channels = learned["size"], learned["channels"]
        pixels = np.empty((len(table), channels, height, width), dtype=np.uint8)
        for row, file in enumerate(table.column(FILE)):
            with _open(file) as stored:
                try:
                    image = _to_opaque_8_bit(ImageOps.exif_transpose(stored), file)
                    image = image.convert("L" if channels == 1 else "RGB")
                except OSError as error:
                    raise InputError(f"{file} is damaged: {error}") from None
            resized = image.resize((width, height), Image.Resampling.BILINEAR)
            pixels[row] = np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
        return torch.from_numpy(pixels)

    def describe(self, learned: Learned) -> list[str]:
        (height, width), channels = learned["size"], learned["channels"]
        return [f"images are {height} high and {width} wide, with {channels} channel(s)"]


def _open(file: str) -> Image.Image:
    try:
        return Image.open(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from None


def _to_opaque_8_bit(image: Image.Image, file: str) -> Image.Image:
    """`image` with 8-bit pixels, and with any transparency laid over white.

    Pillow's own `convert` would clip 16-bit pixels at 255, and lose a drawing that exists only in
    the alpha channel.
    """
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError(f"{file} has 32-bit pixels of no known range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
