"""From a pipeline to a command's words, and what is refused on the way."""

import random

import pytest

from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.spec.work import hashed_desc, work_of


def words(command, checkpoint=None, **params):
    work = work_of({"command": command, "params": params, "seed": 7, "data_seed": 8})
    return work.command_line(folder="/f", parent_model="/m", checkpoint=checkpoint)


def test_params_become_flags():
    params = {"lr": 1e-5, "tied": True, "off": False, "none": None, "sizes": [8, 16], "neg": -1}
    assert words("python 'a b.py'", **params, optim={"betas": {"one": 0.9}}, note="a b; $HOME") == [
        *("python", "a b.py", "--lr=1e-05", "--tied", "--sizes", "8", "16", "--neg=-1"),
        *("--optim.betas.one=0.9", "--note=a b; $HOME"),
    ]


def test_placeholders_are_filled_once_and_what_they_name_is_not_passed_again():
    run = "x -n {params.a.n} {args} {params.text} {seed}-{data_seed} {folder}/o {{seed}} ${HOME} '{\"k\": 1}'"
    command = {"run": run, "resume": ["--from", "{checkpoint}"]}
    assert words(command, "/c", a={"n": [1, 2], "m": 3}, text="{seed} two") == [
        *("x", "-n", "[1,2]", "--a.m=3", "--from", "/c", "{seed} two", "7-8", "/f/o"),
        *("{seed}", "${HOME}", '{"k": 1}'),
    ]
    assert words({"run": ["x", 3], "args": "none", "resume": "-r"}, lr=1) == ["x", "3"]


@pytest.mark.parametrize("seed", range(2))
def test_hydra_gets_back_the_value_that_was_meant(seed):
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from omegaconf import OmegaConf

    dice, parser = random.Random(seed), OverridesParser.create()
    pieces = [*"a1 ,'\"\\$[]{}=:é", "${", "true", "null", "1e3"]
    texts = ["".join(dice.choices(pieces, k=dice.randint(0, 5))) for _ in range(60)]
    for value in [None, True, -3, 1e-5, 2.0, [1, "a,b", [None]], [{"k": "1"}], *texts]:
        for command in ({"run": "x", "args": "hydra"}, {"run": "x v={params.v}", "args": "hydra"}):
            (override,) = parser.parse_overrides(words(command, v=value)[1:])
            back = OmegaConf.to_container(OmegaConf.create({"v": override.value()}), resolve=True)
            assert repr(back["v"]) == repr(value)


def test_how_a_command_is_written_does_not_change_its_fingerprint():
    forms = ["python  t.py", ["python", "t.py"], {"run": "python t.py", "args": "flags"}, "python u.py"]  # fmt: skip
    one, two, three, other = (hashed_desc({"command": form, "params": {}}) for form in forms)
    assert one == two == three != other


def planned(project, *steps, **keys):
    project.pipeline(*steps, **keys)
    return prepare(load(project.file), None)


TRAIN = {"name": "fit", "type": "train", "command": "python t.py", "params": {"lr": 1}}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"command": "t {sede}"}, r'command\.run: {sede} is not a placeholder; did you mean "seed"'),
        ({"command": "t {params.lr2}"}, r'not among the trial\'s params; did you mean "params\.lr"'),
        ({"command": "t {checkpoint}"}, "only in resume"),
        ({"command": "t {fold}"}, "has no folds"),
        ({"command": "t -{args}"}, "a word of its own"),
        ({"command": "t {parent_model}"}, "has no parent"),
        ({"command": "t 'open"}, "no closing quotation"),
        ({"command": "t | tee log"}, 'has "|", but no shell runs it'),
        ({"command": "A=1 t"}, 'write "env A=1"'),
        ({"command": ""}, "is empty"),
        ({"command": 3}, "must be a mapping"),
        ({"command": ["t", {"seed": None}]}, "put a placeholder in quotes"),
        ({"command": {"args": "hydra"}}, r"command\.run: is required"),
        ({"command": {"run": "t", "checkpiont": "c"}}, 'did you mean "checkpoint"'),
        ({"command": {"run": "t", "patterns": {"loss": "loss ("}}}, r"patterns\.loss: 'loss \(' is not a regular expression"),
        ({"command": {"run": "t", "patterns": {"loss": "(a) (b)"}}}, "has 2 groups"),
        ({"command": {"run": "t", "patterns": {"loss": "(a)"}, "metrics_file": "m"}}, "keep one"),
        ({"command": {"run": "t", "resume": "-r"}}, "name that too"),
        ({"command": {"run": "t", "checkpoint": "../c"}}, "not inside the trial's own folder"),
        ({"command": {"run": "t", "model": "{folder}"}}, "not inside the trial's own folder"),
        ({"command": {"run": "t", "model": "/m"}}, "not inside the trial's own folder"),
        ({"params": {"lr": "a\0"}}, "NUL"),
        ({"type": "search", "trials": 2, "objectives": {"a": "min"}, "space": {"params.lr": {"choice": [1, 2]}}, "command": {"run": "t", "args": "none"}}, r"is not passed, with args: none"),
        ({"function": "a:b"}, "keep one kind"),
        ({"processes": 2}, "only through torchrun"),
        ({"score": "best"}, "add objectives"),
        ({"export": "models"}, r"command\.model"),
        ({"command": None, "params": None, "model": "a:b", "data": "a:c", "processes": 2}, r"trainer\.processes"),
    ],
)  # fmt: skip
def test_a_mistake_is_refused_with_its_place(project, keys, said):
    with pytest.raises(InputError, match=rf"pipeline\.yaml:\d+: steps\.fit.*{said}"):
        planned(project, TRAIN | keys)


def test_a_later_step_inherits_the_command_and_an_evaluation_not_its_files(project):
    command = {"run": "t", "args": "hydra", "checkpoint": "c", "resume": "r=1", "model": "m"}
    longer = {"name": "longer", "type": "train", "command": "t long=1"}
    test = {"name": "test", "type": "evaluate", "command": "e {parent_model}"}
    plans = planned(project, TRAIN | {"command": command}, longer, test).plans
    assert plans["longer"].examples[0].desc["command"] == command | {"run": "t long=1"}
    assert plans["test"].examples[0].desc["command"] == {"run": "e {parent_model}", "args": "hydra"}
    with pytest.raises(InputError, match="needs its own"):
        planned(project, TRAIN, {"name": "test", "type": "evaluate"})


def test_only_a_pipeline_with_a_command_stores_scripts_and_configuration(project):
    kept = ["base.txt", "conf/a.yaml", "go", "go.sh", "settings.json", "stages.yaml", "t.py"]
    left = ["notes.txt", "state.json", "join.json", "m/a.stats.json", "wandb/run/config.yaml", "out/1/.hydra/c.yaml", "out/1/m.json"]  # fmt: skip
    for name in [*kept, *left, *(f"labels/{n}.json" for n in range(101))]:
        project.write(name, "#!")
    (project.folder / "go").chmod(0o755)
    project.write("large.json", "x" * 2**21)
    project.write("other.yaml", "steps:\n  - {name: a, type: search}")
    project.write("stages.yaml", "schedule:\n  steps: [10, 20]\ndata: {name: a, type: train}")
    command = {"run": "python t.py --config=base.txt", "checkpoint": "state.json"}
    assert sorted(planned(project, TRAIN | {"command": command}).snapshot.sources) == kept
    function = {"name": "fit", "type": "train", "function": "t:f"}
    assert list(planned(project, function).snapshot.sources) == ["t.py"]


def test_values_spells_booleans_and_a_config_or_wandb_takes_the_words_away():
    params = {"on": True, "off": False, "lr": 1}
    assert words({"run": "x", "args": "values"}, **params)[1:] == ["--on=true", "--off=false", "--lr=1"]  # fmt: skip
    for keys in ({"args": "wandb"}, {"config": "c.yaml"}):
        assert words({"run": "x {params.lr}", **keys}, **params) == ["x", "1"]


@pytest.mark.parametrize(
    ("run", "params", "space", "passed"),
    [
        ("t", {}, {"model.lr": 0.1, "model": "big"}, ["model=big", "model.lr=0.1"]),
        ("t", {"model": "big"}, {"model.lr": 0.1}, ["model=big", "model.lr=0.1"]),
        ("t", {"model": {"lr": 0.1}}, {"model": "big"}, ["model=big", "model.lr=0.1"]),
        ("t", {"model.lr": 9, "model": "big"}, {"model.lr": 0.1}, ["model.lr=0.1", "model=big"]),
        ("t model={params.model}", {}, {"model": "big", "model.lr": 0.1}, ["model=big", "model.lr=0.1"]),
    ],
)  # fmt: skip
def test_a_hydra_group_goes_with_one_of_its_keys(project, run, params, space, passed):
    domains = {f"params.{key}": {"choice": [value]} for key, value in space.items()}
    search = {"name": "s", "type": "search", "trials": 1, "objectives": {"a": "min"}}
    search |= {"command": {"run": run, "args": "hydra"}, "params": params, "space": domains}
    child = {"name": "later", "type": "train", "params": {"model": {"lr": 0.2}}}
    first, later = (plan.examples[0] for plan in planned(project, search, child).plans.values())
    assert first.work.example_line[1:] == passed
    assert sorted(later.work.example_line[1:]) == ["model.lr=0.2", "model=big"]
