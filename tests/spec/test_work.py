import inspect
import subprocess
import sys

import pytest

from dasktrain.runner.kinds import Kind, kind_of
from dasktrain.spec.pipeline import Layer
from dasktrain.spec.work import KINDS, FunctionWork, TrainerWork, work_of
from tests.core.simulation import Simulation


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_a_runner_module_with_every_function(kind):
    module = kind_of(kind({}))
    for name, wanted in inspect.getmembers(Kind, inspect.isfunction):
        if not name.startswith("_"):
            _, *arguments = inspect.signature(wanted).parameters
            assert list(inspect.signature(getattr(module, name)).parameters) == arguments


@pytest.mark.parametrize(
    ("desc", "kind"),
    [
        ({"function": "m:f"}, FunctionWork),
        ({"function": "m:f", "trainer": {}}, FunctionWork),
        ({"function": None, "model": "mlp"}, TrainerWork),
    ],
)
def test_a_desc_is_read_as_the_kind_that_it_names(desc, kind):
    assert type(work_of(desc)) is kind


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_has_the_keys_of_each_kind(kind):
    assert set(kind.schemas()) <= set(kind.own_keys()) <= set(Layer.model_fields)


def test_a_kind_expands_the_short_form_of_its_key():
    assert Layer(command="python train.py").layer == {"command": {"run": "python train.py"}}


@pytest.mark.parametrize(
    ("desc", "merged"),
    [
        ({"function": "m:f"}, {"model": {"lr": 1}}),
        ({"command": {"run": "train"}}, {"model": {"lr": 1}}),
        ({"command": {"run": "train", "args": "hydra"}}, {"model": "small", "model.lr": 1}),
    ],
)
def test_only_hydra_keeps_a_config_group_beside_its_keys(desc, merged):
    assert work_of(desc).merge_params({"model": "small"}, {"model": {"lr": 1}}) == merged


def test_a_search_can_choose_the_function_itself():
    space = {"function": {"choice": ["m:f", "m:g"]}}
    step = {
        "name": "s",
        "type": "search",
        "sampler": "grid",
        "space": space,
        "objectives": {"loss": "min"},
    }
    run = Simulation({"steps": [step]}, lambda desc, _: {"loss": desc["function"] == "m:f"}).run()
    assert [trial.work.reference for trial in run.kept("s")] == ["m:g"]


def test_the_runner_of_a_function_loads_neither_pydantic_nor_torch():
    imports = "import sys, dasktrain.runner.process.fork_server, dasktrain.runner.kinds.function"
    code = f"{imports}; print([name for name in ('pydantic', 'torch') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
