"""What a function is given, and what is kept of it, with no cluster."""

import functools

import pytest
import torch

from dasktrain.errors import SettingError
from dasktrain.runner.kinds import function
from dasktrain.runner.saving.saved_models import save_state_dict
from dasktrain.spec.work import FunctionWork
from tests.fusion.zoo import Merging


def with_a_default(trial, lr=0.5): ...


def by_keyword(trial, *, lr): ...


def unrelated(lr, verbose=False): ...


bound = functools.partial(by_keyword, lr=0.5)


def check(name):
    work = FunctionWork({"function": f"{__name__}:{name}", "params": {"lr": 0.1}})
    return function.check(work, evaluates=False, objectives={})


@pytest.mark.parametrize("name", ["with_a_default", "by_keyword", "bound"])
def test_a_parameter_that_is_named_like_one_of_params_is_refused(name):
    with pytest.raises(SettingError, match=r"trial\.params\['lr'\]"):
        check(name)


def test_the_trial_and_other_parameters_may_have_any_name():
    assert check("unrelated") == []


def test_a_module_that_has_merged_its_weights_loads_to_the_same_model(tmp_path):
    scored, loaded, rows = Merging(), Merging(), torch.randn(5, 7)
    torch.nn.init.ones_(scored.correction)
    expected = scored.eval()(rows)
    save_state_dict(scored, tmp_path / "model.pt")
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))
    torch.testing.assert_close(loaded.eval()(rows), expected)
    assert torch.equal(scored(rows), expected)
