"""Domains with a `step`."""

import pytest
from pydantic import ValidationError

from dasktrain.search.samplers import RandomSampler
from dasktrain.search.tpe import TpeSampler
from dasktrain.spec.load.overrides import apply_overrides
from dasktrain.spec.load.yaml_file import read_text
from dasktrain.spec.planning import grid
from dasktrain.spec.schema.algorithms import TpeSettings
from dasktrain.spec.schema.space import Domain, Space, space_problems
from tests.search.test_gp import gp, searched

DOMAINS = {"x": Domain(uniform=[0.1, 0.75], step=0.1), "n": Domain(int=[32, 100], step=32)}
XS, NS = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7], [32, 64, 96]


@pytest.mark.parametrize("sampler", [RandomSampler(), TpeSampler(TpeSettings()), gp()])
def test_a_sampler_proposes_each_step_and_nothing_between(sampler):
    trials = searched(
        sampler, lambda p: {"loss": abs(p["x"] - 0.3) + p["n"] / 999}, 40, space=DOMAINS
    )
    assert sorted({trial.hps["x"] for trial in trials}) == XS
    assert {repr(trial.hps["n"]) for trial in trials} == set(map(repr, NS))


def test_a_grid_covers_the_steps_that_are_not_forbidden():
    points = list(grid.points(Space(DOMAINS, [{"x": [0.3, 0.7]}])))
    assert points == [{"x": x, "n": n} for x in XS if x not in (0.3, 0.7) for n in NS]


def test_forbid_and_try_first_may_name_only_steps():
    assert not list(space_problems(DOMAINS, [{"x": 0.3}], [{"x": 0.7, "n": 96}]))
    problems = space_problems(DOMAINS, [{"x": 0.35}], [{"x": 0.75, "n": 100}])
    assert [path for path, _ in problems] == [("forbid", 0, "x"), ("try_first", 0, "x"), ("try_first", 0, "n")]  # fmt: skip


@pytest.mark.parametrize(
    ("domain", "said"),
    [
        ({"loguniform": [1, 9], "step": 1}, "not for loguniform"),
        ({"int": [1, 9], "step": 0.5}, "must be whole"),
        ({"uniform": [0, 1], "step": 0}, "greater than 0"),
        ({"uniform": [0, 1], "step": 2}, "wider than the range"),
        ({"uniform": [0, 1], "step": 1e-300}, "makes over"),
    ],
)
def test_a_step_that_cannot_be_is_refused(domain, said):
    with pytest.raises(ValidationError, match=said):
        Domain(**domain)


def test_set_tells_a_domains_step_from_a_param_of_that_name():
    document = read_text("space: {params.x: {int: [1, 9]}}", "file")
    overrides = ["space.params.x.step=2", "space.params.lr.step={choice: [1]}"]
    space = apply_overrides(document, overrides).data["space"]
    assert space == {"params.x": {"int": [1, 9], "step": 2}, "params.lr.step": {"choice": [1]}}
