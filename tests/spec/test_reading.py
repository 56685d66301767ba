import json

import pytest

from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.spec.load.yaml_file import read_file, read_text, to_yaml
from dasktrain.spec.plain import MAX_BYTES

GOOD = """\
name: demo
defaults:
  model: {type: "net:MLP", width: 8}
  data: "net:load"
  trainer:
    epochs: 2
steps:
  - name: search
    type: search
    trials: 4
    space:
      trainer.optimizer.lr: {loguniform: [1e-4, 1]}
  - name: fit
    type: train
"""


@pytest.fixture
def prepared(tmp_path):
    def go(text, *overrides):
        path = tmp_path / "pipeline.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return prepare(load(path, overrides), None)

    return go


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials: 4", "trails: 4", ':10: steps.search.trails: unknown key; did you mean "trials"?'),
        ("trials: 4", "trials: many", ":10: steps.search.trials: must be a whole number, not 'many'"),
        ("trials: 4", "trials: true", ":10: steps.search.trials: must be a whole number"),
        ("trials: 4", "trials: 0", ":10: steps.search.trials: must be greater than or equal to 1"),
        ("trials: 4", "trials: 4\n    trials: 5", ":11: steps.search.trials: is given twice, first on line 10"),
        ("    trials: 4", "\ttrials: 4", ":10: a tab cannot be used"),
        ("    trials: 4\n", "", ":8: steps.search.trials: is required"),
        ("[1e-4, 1]", "[1, 1e-4]", ":12: steps.search.space.trainer.optimizer.lr.loguniform: the range is reversed"),
        ("[1e-4, 1]", "[1, 1]", "the range is empty"),
        ("[1e-4, 1]", "[]", "must be [low, high]"),
        ("[1e-4, 1]", "[0, 1]", "must start above 0"),
        ("[1e-4, 1]", "[1e-4, .inf]", "must be a finite number"),
        ("{loguniform: [1e-4, 1]}", "{choice: []}", "choice: is empty"),
        ("{loguniform: [1e-4, 1]}", "[1, 2]", "must be a domain, such as {choice: [1, 2]}"),
        ("trials: 4", "sampler: grid", "a grid cannot cover a continuous range"),
        ("trials: 4", "trials: 4\n    sampler: tep", 'unknown sampler "tep"; did you mean "tpe"?'),
        ("trials: 4", "trials: 4\n    pruner: {type: asha, first_run: 2}", 'pruner.first_run: unknown key; did you mean "first_rung"?'),
        ("trials: 4", "trials: 4\n    init: parent", ":11: steps.search.init: is a key of train steps"),
        ("trials: 4", "reproducible: 2\n    time_budget: 9", "reproducible refuses it"),
        ("trials: 4", "trials: 4\n    forbid: [{model.depth: 2}]", "forbid.0.model.depth: is not in the space"),
        ("trainer.optimizer.lr:", "lr:", "space.lr: is not a dotted key of a desc"),
        ("trainer.optimizer.lr:", "params.lr:", "space.params.lr: would have no effect"),
        ("trainer.optimizer.lr:", "trainer.epochs:", ":12: steps.search.space.trainer.epochs: must be a whole"),
        ("epochs: 2", "optimizer: {lr:0.1}", ':6: defaults.trainer.optimizer: "lr:0.1" has no value'),
        ("epochs: 2", "epoch:", ":6: defaults.trainer.epoch: unknown key"),
        ("name: demo", "sead:", ':1: sead: unknown key; did you mean "seed"?'),
        ("name: demo", "name:\xa0demo", ":1: has a no-break space"),
        ("epochs: 2", "epoch: 2", ':6: defaults.trainer.epoch: unknown key; did you mean "epochs"?'),
        ("defaults:", "defaults:\n  retries: -1", ":3: defaults.retries: must be greater"),
        ("defaults:", "defaults:\n  keeps: 1", ':3: defaults.keeps: unknown key; did you mean "keep"?'),
        ('  data: "net:load"\n', "", "steps.search.data: is required"),
        ("name: fit", "name: ../fit", ':13: steps.../fit.name: "../fit" names a folder'),
        ("name: fit", "name: _steps_", "is used by the run folder itself"),
        ("name: fit", "name: Search", ":13: steps.Search.name: is the name of an earlier one"),
        ("name: demo", "name: /etc", ":1: name:"),
        ("type: train", "type: trian", "unknown value 'trian'; did you mean \"train\"?"),
        ("type: train", "type: train\n    from: serch", ':15: steps.fit.from: "serch" is not an earlier step; did you mean "search"?'),
        ("type: train", "type: train\n    from: fit", "is not an earlier step"),
        ("type: train", "type: evaluate\n    from: null", "needs trained weights"),
        ("type: train", "type: train\n    models_folder: nowhere", "nowhere is not a folder"),
        ("type: train", "type: train\n    models_folder: .", "holds no desc"),
        ("type: train", "type: train\n    models_folder: '{local_base_path}/output/serch'", 'did you mean "{local_base_path}/output/search"?'),
        ("type: train", "type: train\n    resources: {gpus: 1.5}", "a whole number or a fraction"),
        ("type: train", "type: train\n    export: {folder: x, name: '{units}'}", 'did you mean "unit"?'),
        ("type: train", "type: train\n    units: [{name: a}, {name: a}]", "units.a.name: is the name of an earlier"),
        ("type: train", "type: train\n    units: [{name: a, trainer: {epochs: x}}]", ":15: steps.fit.units.a.trainer.epochs:"),
        ("type: train", "type: train\n    params: {a: 1}", "only a function or a command gets params"),
        ("type: train", "type: train\n    function: train", 'write it as "module:name"'),
        ("name: demo", "name: !!python/object/apply:os.getcwd []", "is not supported"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_line_and_key(prepared, old, new, message):
    assert old in GOOD
    with pytest.raises(InputError) as refused:
        prepared(GOOD.replace(old, new))
    assert message in str(refused.value)
    assert "pipeline.yaml:" in str(refused.value)


def test_a_function_search_needs_objectives_and_its_evaluation_a_function(prepared):
    search = "steps:\n- {name: s, type: search, function: 'm:f', trials: 1, space: {params.x: {int: [1, 2]}}"
    with pytest.raises(InputError, match="a function or command search needs them"):
        prepared(search + "}")
    with pytest.raises(InputError, match="needs a function of its own"):
        prepared(search + ", objectives: {loss: min}}\n- {name: e, type: evaluate}")


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_saved_on_windows_reads_the_same(prepared, encode):
    assert prepared(encode(GOOD)).data == prepared(GOOD).data


def test_json_with_tabs_and_escapes_reads_as_json_does(tmp_path):
    data = {"name": "a\U0001f600", "lr": 1e-05, "steps": [{"x": None}]}
    (tmp_path / "p.json").write_text(json.dumps(data, indent="\t"))
    assert read_file(tmp_path / "p.json").data == data


def test_no_is_a_name_and_exponents_are_numbers(prepared):
    candidate = prepared(
        GOOD.replace("name: fit", "name: no"), "defaults.trainer.optimizer.lr=5e-4"
    )
    assert list(candidate.plans) == ["search", "no"]
    assert candidate.data["defaults"]["trainer"]["optimizer"]["lr"] == 5e-4
    domain = candidate.plans["search"].step.space["trainer.optimizer.lr"]
    assert (domain.low, domain.high) == (1e-4, 1.0)


def test_set_reaches_steps_by_name_and_keys_with_dots(prepared):
    data = prepared(
        GOOD,
        "steps.search.trials=50",
        "steps.search.space.trainer.optimizer.lr.loguniform=[5e-4, 1]",
        "steps.search.space.model.width={choice: [4, 8]}",
        "defaults.data.size=3",
    ).data
    assert data["steps"][0]["trials"] == 50
    assert data["steps"][0]["space"] == {
        "trainer.optimizer.lr": {"loguniform": [5e-4, 1]},
        "model.width": {"choice": [4, 8]},
    }
    assert data["defaults"]["data"] == {"type": "net:load", "size": 3}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps.serch.trials=1", 'has no "serch"; did you mean "search"?'),
        ("steps.search.trails=1", "--set steps.search.trails=1: steps.search.trails: unknown key"),
        ("steps.search.trials=x", "--set steps.search.trials=x: steps.search.trials: must be"),
        ("seed", "write it as dotted.key=value"),
        ("steps.search.trials.x=1", "has no keys"),
    ],
)
def test_a_bad_set_is_blamed_on_the_flag(prepared, override, message):
    with pytest.raises(InputError) as refused:
        prepared(GOOD, override)
    assert message in str(refused.value)


def test_size_nesting_and_aliases_have_limits(prepared):
    with pytest.raises(InputError, match="larger than 4 MB"):
        prepared(GOOD + "#" * MAX_BYTES)
    for depth in (40, 1000):
        with pytest.raises(InputError, match="nested more than 32"):
            prepared(GOOD + "tags: " + "[" * depth + "]" * depth)
    with pytest.raises(InputError, match="nested more than 32"):
        prepared(GOOD + "tags: &a [*a]")
    laughs = "".join(f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9))
    with pytest.raises(InputError, match="with aliases expanded"):
        prepared(GOOD + "tags:\n  - &a0 x\n" + laughs)


def test_anchors_merge_and_the_stored_file_reads_back():
    data = read_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: ['1e-3', 'true', 1e-7]", "t").data
    assert data["b"] == {"x": 1, "y": 3}
    assert read_text(to_yaml(data), "t").data == data
