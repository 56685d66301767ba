import re

import pytest

from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.views.plans import describe_step

PIPELINE = """\
defaults: {function: "m:f"}
steps:
  - name: a
    type: train
    objectives: {loss: min, speed: max}
    # a
  - name: b
    type: search
    trials: 3
    keep: 2
    space: {params.x: {uniform: [0, 1]}}
    objectives: {size: min, loss: min}
    # b
  - name: c
    type: train
    # c
"""


@pytest.fixture
def plans(tmp_path):
    def prepared(text=PIPELINE, **keys_by_step):
        for step, keys in keys_by_step.items():
            text = text.replace(f"# {step}", keys.replace("\n", "\n    "))
        (tmp_path / "pipeline.yaml").write_text(text)
        return prepare(load(tmp_path / "pipeline.yaml"), None).plans

    return prepared


@pytest.mark.parametrize(
    ("keys", "waits_for", "parents"),
    [
        ("", "b", "b"),
        ("after: []", "b", "b"),
        ("after: a", "ab", "b"),
        ("from: a", "ab", "a"),
        ("from: null", "b", ""),
        ("from: a\nafter: []", "a", "a"),
        ("from: null\nafter: []", "", ""),
        ("from: [b, a]\nafter: []", "ab", "ba"),
        ("models_folder: '{local_base_path}/output/a'\nafter: []", "a", "a"),
    ],
)
def test_a_step_waits_for_its_after_and_for_its_parents(plans, keys, waits_for, parents):
    plan = plans(c=keys)["c"]
    assert sorted(plan.waits_for) == list(waits_for)
    assert [parent.name for parent in plan.parent_steps] == list(parents)


def test_a_search_can_be_told_to_start_at_once_in_the_same_words(plans):
    assert plans(b="from: null\nafter: []")["b"].waits_for == ()


def test_children_of_several_steps_inherit_the_objectives_that_those_share(plans):
    plan = plans(c="from: [a, b]\nafter: []\nkeep: 1")["c"]
    assert describe_step(plan) == "c: trains 3 models from a and b; keeps 1 by min loss"


DISAGREEING = PIPELINE.replace("size: min, loss: min", "size: min")
TRAINER = "model: mlp\ndata: m:data"


def test_where_they_share_none_the_defaults_hold_or_else_the_children_are_not_ranked(plans):
    assert plans(DISAGREEING, c="from: [a, b]")["c"].objectives == {}
    with_defaults = DISAGREEING.replace('"m:f"', '"m:f", objectives: {gain: max}')
    assert plans(with_defaults, c="from: [a, b]")["c"].objectives == {"gain": "max"}


@pytest.mark.parametrize("keys", ["keep: 1", TRAINER])
def test_a_step_that_needs_an_objective_must_then_name_one(plans, keys):
    problem = "objectives: is required, since the steps in from share none (a has loss, speed; b"
    with pytest.raises(InputError, match=re.escape(problem)):
        plans(DISAGREEING, c=f"from: [a, b]\n{keys}")


def test_the_trainers_own_objective_is_shared_with_a_step_that_names_it(plans):
    text = PIPELINE.replace("objectives: {loss: min, speed: max}", "")
    text = text.replace("size: min, loss: min", "val_loss: min")
    assert plans(text, a=TRAINER, c="from: [a, b]\nkeep: 1")["c"].objectives == {"val_loss": "min"}


def test_a_setting_that_suits_only_some_parents_is_refused_with_the_step_that_it_does_not(plans):
    with pytest.raises(InputError, match=r'a command gets params.*trials from "a"\)'):
        plans(a=TRAINER, c="from: [b, a]\nparams: {y: 1}")


@pytest.mark.parametrize(
    ("keys", "ending"),
    [
        ({"c": "from: a"}, "from a"),
        ({"b": "after: []", "c": "from: a\nafter: []"}, "from a"),
        ({"b": "after: []", "c": "from: a\nafter: b"}, "from a; also waits for b"),
        ({"c": "from: null\nafter: []"}, "1 model; waits for no other step"),
        (
            {"b": "after: []", "c": "from: a"},
            "from a; also waits for b (the step before it; set after to change that)",
        ),
    ],
)
def test_the_plan_names_what_a_step_waits_for_besides_its_parents(plans, keys, ending):
    assert describe_step(plans(**keys)["c"]).endswith(ending)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"c": "after:\n- a\n- bb"}, ':18: steps.c.after.1: "bb" is not an earlier step; did you mean "b"?'),
        ({"c": "after: nope"}, ':16: steps.c.after: "nope" is not an earlier step; use one of: a, b'),
        ({"a": "after: [c]"}, ':6: steps.a.after: "c" is not an earlier step; the steps would wait in a cycle: a -> c -> b -> a'),
        ({"b": "after: [b]"}, ':13: steps.b.after: "b" is not an earlier step; the steps would wait in a cycle: b -> b'),
        ({"a": "after: b", "b": "after: []"}, ':6: steps.a.after: "b" is not an earlier step; move it above "a"'),
        ({"c": "from: [a, c]"}, ':16: steps.c.from.1: "c" is not an earlier step; the steps would wait in a cycle'),
        ({"c": "from: [a, a]"}, ':16: steps.c.from.1: "a" is listed twice'),
        ({"c": "after: a, b"}, ':16: steps.c.after: "a, b" is not an earlier step; write several steps as a list: [a, b]'),
        ({"c": "from: []\ninit: parent"}, ":16: steps.c.from: this step needs trained weights; name a step"),
        ({"c": "after: 3"}, ":16: steps.c.after: must be a list"),
        ({"c": "after: [3]"}, ":16: steps.c.after.0: must be text"),
        ({"b": "from: [a]"}, ":13: steps.b.from: is a key of train, evaluate and ensemble steps"),
    ],
)  # fmt: skip
def test_a_wrong_name_or_a_circle_is_refused_with_its_line(plans, keys, message):
    with pytest.raises(InputError) as refused:
        plans(**keys)
    assert f"pipeline.yaml{message}" in str(refused.value)
