"""Input past a limit is refused before it costs time or memory, and the manual has each limit."""

import itertools
import json
import random

import pytest

from dasktrain.spec import pipeline, plain
from dasktrain.spec.planning import grid, limits
from dasktrain.spec.schema.space import Domain, Space
from tests.documents import page

FUNCTION = {"function": "t:fit", "objectives": {"loss": "min"}}
TEN = {"int": [0, 9]}


def train(name="fit", **keys):
    return {"name": name, "type": "train", **keys}


def search(space, **keys):
    return {"name": "search", "type": "search", "space": {f"params.{k}": v for k, v in space.items()}, **keys}  # fmt: skip


def units(name, count):
    return [{"name": str(n), "params": {name: n}} for n in range(count)]


DIGITS = dict.fromkeys("abcdefghij", TEN)
TOO_LARGE = {
    "repeats": ([train(repeats=10**9)], "limit of 1,000,000 trials"),
    "repeats of repeats": ([train(n, repeats=2000) for n in "ab"], "2,000 parent(s) x 1 unit(s) x 2,000"),
    "forbidden points": ([search(DIGITS, sampler="grid", trials=1, forbid=[{"params.a": 0}])], "1,000,000 forbidden"),
    "all forbidden": ([search(DIGITS, sampler="grid", forbid=[{"params.j": n} for n in range(10)] * 100)], "1,000,000 forbidden"),
    "grid": ([search({"a": {"int": [0, 10**30]}}, sampler="grid")], "over 1,000,000 points"),
    "variants": ([train(n, units=units(n, 400), keep=1) for n in "ab"], "the limit is 100,000"),
    "settings": ([train(repeats=10**5, params={"text": "x" * 10**5})], "the limit is 500 MB"),
    "keys": ([search({f"k{n}": TEN for n in range(501)}, trials=1)], "the limit is 500"),
    "steps": ([train(str(n)) for n in range(1001)], "the limit is 1,000"),
}  # fmt: skip


def check(project, status):
    """Under 2 GB of address space, and 20 s of processor time."""
    project.write("t.py", "def fit(trial): return 1")
    capped = ["sh", "-c", 'ulimit -v 2000000; ulimit -t 20; exec "$@"', "-"]
    return project.cli("check", project.file, status=status, prefix=capped)


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_plan_past_a_limit_is_refused_quickly_and_in_little_memory(project, case):
    steps, problem = TOO_LARGE[case]
    project.file.write_text(json.dumps({"defaults": FUNCTION, "steps": steps}))
    assert problem in check(project, 2)


def test_a_long_text_cannot_be_multiplied_by_aliases(project):
    project.file.write_text(
        f"x-a: &a {'x' * 10**5}\nx-b: &b [{'*a,' * 300}]\ntags: [{'*b,' * 300}]"
    )
    assert "over 32 MB with aliases expanded" in check(project, 2)


def test_a_huge_space_or_budget_that_is_never_spelt_out_is_no_problem(project):
    chain = {f"k{n}": TEN | {"when": {f"params.k{m}": [0] for m in range(n)}} for n in range(40)}
    steps = [
        search(DIGITS, trials=10**12, forbid=[{"params.a": 0}]),
        search(chain, trials=5) | {"name": "chain"},
    ]
    project.file.write_text(json.dumps({"defaults": FUNCTION, "steps": steps}))
    assert "is valid" in check(project, 0)


def test_the_manual_has_every_limit():
    section = page("reference/pipeline.md").partition("## Limits")[2]
    counts = [value for module in (grid, limits, pipeline, plain) for name, value in vars(module).items() if name.startswith("MAX_")]  # fmt: skip
    assert len(counts) >= 11
    for value in counts:
        forms = (f"| {value:,}", f"| {value / 10**6:g} MB", f"| {value / 2**20:g} MB")
        assert any(form in section for form in forms), value


@pytest.mark.parametrize("seed", range(50))
def test_a_grid_has_the_allowed_points_in_order(seed):
    draw = random.Random(seed)
    pool = [0, 1, 2.0, True, None, "1", [1], [1, 2], {"a": 1}]
    choices = {key: draw.sample(pool, 3) for key in "abc"}
    when = {"a": draw.sample(choices["a"], 2)} if seed % 2 else {}
    domains = {key: Domain(choice=each, when=when if key == "b" else {}) for key, each in choices.items()}  # fmt: skip
    forbid = [
        {key: draw.choice([draw.choice(choices[key]), draw.sample(choices[key], 2), 2]) for key in draw.sample("abc", 2)}
        for _ in range(draw.randrange(4))
    ]  # fmt: skip
    space, expected = Space.ordered(domains, forbid), {}
    for values in itertools.product(*choices.values()):
        point = dict(zip("abc", values, strict=True))
        point = {key: value for key, value in point.items() if domains[key].applies(point)}
        if not space.forbids(point):
            expected[plain.value_key(point)] = None
    assert [plain.value_key(point) for point in grid.points(space)] == list(expected)
