"""Fashion-MNIST, from a folder with its four IDX files."""

import gzip
from pathlib import Path

import numpy as np


def read_idx(path: Path) -> np.ndarray:
    """An IDX file of bytes, gzipped or not. Its fourth byte is the number of dimensions."""
    packed = path.with_name(path.name + ".gz")
    raw = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)


def load(folder: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    def split(prefix: str) -> tuple[np.ndarray, np.ndarray]:
        images = read_idx(Path(folder, f"{prefix}-images-idx3-ubyte"))
        labels = read_idx(Path(folder, f"{prefix}-labels-idx1-ubyte"))
        return images[:, None].astype(np.float32) / 255, labels

    return {"train": split("train"), "test": split("t10k")}
