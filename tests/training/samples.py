"""Small generated data sets for the built-in data types."""

import csv
import random

import numpy as np
from PIL import Image

HEADER = ["Body mass", "Size", "Côte", "Kind"]
GOOD, BAD = ["good", "superb", "lovely"], ["bad", "awful", "dull"]
FILLER = ["the", "film", "was", "rather", "and", "plot"]


def animals(count=60, seed=0):
    """Rows under `HEADER`. The mass gives the kind away, and two columns have gaps."""
    draw = random.Random(seed)
    rows = []
    for number in range(count):
        heavy = number % 2
        mass = f"{(3000 if heavy else 1200) + draw.uniform(-150, 150):.1f}"
        size = "" if number % 7 == 3 else f"{draw.uniform(-1, 1):.2f}"
        coast = draw.choice(["nord", "côte sud", "east, far", ""])
        rows.append([mass, size, coast, "éland" if heavy else "okapi"])
    return rows


def write_table(path, rows, *, encoding="utf-8", **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return str(path)


def stripes(folder, count=20, seed=0):
    """Class folders of noisy pictures with a bright row or a bright column. Returns a manifest."""
    draw = np.random.default_rng(seed)
    listed = []
    for kind in ("across", "down"):
        (folder / kind).mkdir(parents=True)
        for number in range(count):
            pixels = draw.integers(0, 60, (8, 8), dtype=np.uint8)
            pixels[draw.integers(8)] = 255
            listed.append([f"{kind}/{number:02}.png", kind])
            Image.fromarray(pixels if kind == "across" else pixels.T).save(folder / listed[-1][0])
    return [["file", "label"], *listed]


def reviews(count=80, seed=0):
    draw = random.Random(seed)
    rows = [["text", "label"]]
    for number in range(count):
        words = [*draw.choices(FILLER, k=draw.randint(2, 5)), draw.choice([GOOD, BAD][number % 2])]
        draw.shuffle(words)
        rows.append([" ".join(words).capitalize() + ".", ["liked", "disliked"][number % 2]])
    return rows
