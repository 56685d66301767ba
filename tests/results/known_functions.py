"""Searches of functions in which it is known which keys matter."""

import itertools
import math
import random

from tests.story import SEARCH, Story

DOMAINS = {
    "lr": {"loguniform": [1e-5, 1e-1]},
    "opt": {"choice": ["adam", "sgd"]},
    "width": {"int": [1, 4]},
    "dropout": {"uniform": [0, 1]},
}
GRID = {"lr": [1e-5, 1e-4, 1e-3, 1e-2, 1e-1], "opt": ["adam", "sgd"], "width": [1, 2, 3, 4], "dropout": [0.1, 0.5, 0.9]}  # fmt: skip


def _power(point):
    return (math.log10(point["lr"]) + 3) / 2  # from -1 to 1


CASES = {
    "one key": (lambda p: _power(p) ** 2, ["lr"]),
    "a sum": (lambda p: abs(_power(p)) + p["dropout"], ["lr", "dropout"]),
    "opposite best rates": (lambda p: (_power(p) - (0.5 if p["opt"] == "sgd" else -0.5)) ** 2, ["lr", "opt"]),
    "a product": (lambda p: (p["width"] - 2.5) * (p["dropout"] - 0.5), ["width", "dropout"]),
    "a cliff": (lambda p: 1e6 if _power(p) > 0.4 else p["width"] / 4, ["lr", "width"]),
}  # fmt: skip


def searched(root, case, sampler, seed, trials=120):
    """A search with slightly noisy scores and its keys in a random order, and the keys that matter."""
    (loss, mattering), chance = CASES[case], random.Random(f"{case} {seed}")
    names = chance.sample(list(DOMAINS), len(DOMAINS))
    story = Story(root, SEARCH | {"space": {f"params.{name}": DOMAINS[name] for name in names}})
    story.open()
    for values in itertools.islice(itertools.product(*map(GRID.get, names)), trials):
        point = dict(zip(names, values, strict=True))
        if sampler == "random":
            point = {"lr": 10 ** chance.uniform(-5, -1), "dropout": chance.random()}
            point |= {name: chance.choice(GRID[name]) for name in ("opt", "width")}
        story.end(story.start(story.propose(**point)), loss=loss(point) + chance.gauss(0, 0.02))
    return story, {f"params.{name}" for name in mattering}
