import dataclasses

import pytest

from dasktrain.core.state.run_state import Inputs
from dasktrain.errors import InputError
from dasktrain.spec.checks.several_models import advice_on
from dasktrain.spec.planning import auto
from tests.core.simulation import inputs_of

TRAINER = {"model": "m:net", "data": "m:rows"}
SEARCH = {"name": "a", "type": "search", "trials": 2, "space": {"model.width": {"int": [1, 9]}}}
FIT = {"name": "a", "type": "train", **TRAINER}
BLEND = {"name": "blend", "type": "ensemble"}
NEXT = {"name": "next", "type": "train"}
TEST = {"name": "test", "type": "evaluate"}
FUNCTION = {"name": "a", "type": "train", "function": "m:f"}
COMMAND = {"name": "a", "type": "train", "command": "python train.py"}
TABLE = {"type": "csv", "path": "a.csv", "target": "y", "group": "site"}


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ([FIT | {"folds": 1}], "must be a whole number from 2"),
        ([FIT | {"folds": True}], "must be a whole number from 2"),
        ([FIT | {"folds": {"groups": "x"}}], 'did you mean "group"'),
        ([FIT | {"folds": 1001}], "the limit is 1,000"),
        ([FIT | {"folds": {"group": "x"}, "data": TABLE}], "differs from data.group"),
        ([FIT, {"name": "b", "type": "evaluate", "folds": 3}], "is a key of search and train"),
        ([FUNCTION | {"folds": {"stratify": True}}], "a function splits its data itself"),
        ([COMMAND | {"folds": 3}], "would not know its fold"),
        ([COMMAND | {"folds": 3, "command": "a {fold}"}, NEXT], "the step has no folds"),
        ([FIT | {"folds": 3}, NEXT | {"init": "parent"}], "give this step the same folds"),
        ([FIT, NEXT | {"init": "parent", "folds": 3}], "rows that these folds validate on"),
        ([FIT | {"folds": 3, "export": {"folder": "x", "format": "module"}}], "as one module"),
        (
            [
                FIT | {"data": TABLE | {"group": None}},
                NEXT | {"init": "parent", "folds": {"group": "a"}},
            ],
            "rows that these folds validate on",
        ),
        (
            [FIT | {"folds": 3}, NEXT | {"init": "parent", "folds": 3, "data_seed": 5}],
            "rows that these folds validate on",
        ),
        ([FIT | {"folds": 3}, TEST, NEXT | {"init": "parent", "folds": 3}], "that trained them"),
        (
            [
                FIT | {"folds": 3},
                TEST,
                TEST | {"name": "b", "trainer": {"adversarial": {"eps": 0.1}}},
            ],
            "one model at a time",
        ),
        ([BLEND], "needs trained weights"),
        ([FUNCTION, BLEND], "has a function, whose outputs cannot be combined"),
        ([FIT | {"trainer": {"loss": "model"}}, BLEND], "loss: model"),
        ([FIT, BLEND, BLEND | {"name": "twice"}], "holds an ensemble"),
        ([FIT, BLEND, NEXT], "an ensemble cannot be trained"),
        ([FIT, BLEND | {"objectives": {"test_loss": "min"}}], "chosen on val rows"),
        ([FIT, BLEND | {"data": "m:other"}], "as they were trained"),
        (
            [FIT | {"folds": 3}, FIT | {"name": "b", "folds": 4}, BLEND | {"from": ["a", "b"]}],
            "folds or validation rows differ .a has 3 folds.*b has 4 folds",
        ),
        (
            [SEARCH | TRAINER | {"pruner": {"type": "auto", "first_rung": 2}}],
            "auto takes no arguments",
        ),
        ([SEARCH | TRAINER | {"pause": True}], "pruner: .type: asha, pause: true"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(steps, said):
    with pytest.raises(InputError, match=said):
        inputs_of({"steps": steps})


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (
            [SEARCH | TRAINER | {"folds": 5, "epoch_budget": 20, "trainer": {"epochs": 9}}],
            "takes 45 epochs",
        ),
        ([SEARCH | TRAINER, BLEND], "only one candidate"),
        ([SEARCH | TRAINER | {"keep": 2}, BLEND], ""),
        ([FIT | {"folds": {"group": "site"}}, NEXT], 'the groups of "site"'),
        ([FIT | {"folds": {"group": "site"}, "data": TABLE}, NEXT], ""),
    ],
)
def test_what_is_unlikely_to_be_meant_gets_a_warning(steps, said):
    warnings = " ".join(advice_on(list(inputs_of({"steps": steps}).plans.values())[-1]))
    assert said in warnings if said else not warnings


def test_a_run_keeps_what_auto_was_when_it_was_made(monkeypatch):
    written = {"steps": [SEARCH | TRAINER | {"sampler": "auto", "pruner": "auto"}]}
    first = inputs_of(written).stored
    monkeypatch.setattr(
        auto, "best_pruner", lambda can_pause, rungs: {"type": "asha", "first_rung": 7}
    )
    assert inputs_of(written).stored.pipeline != first.pipeline
    unsettled = {**first.pipeline, **written}
    plans = Inputs(dataclasses.replace(first, pipeline=unsettled)).plans
    assert auto.settled(unsettled, plans, first.settled)[0] == first.pipeline
