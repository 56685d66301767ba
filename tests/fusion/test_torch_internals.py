"""torch's private names stand in one module of each package, and a missing one is refused."""

import re
import sys

import pytest
import torch

from dasktrain.errors import SettingError
from dasktrain.runner.kinds import trainer as kind
from dasktrain.spec.work import TrainerWork
from tests.training.local_trial import REPOSITORY
from tests.training.project import own

PRIVATE = re.compile(r"\b(torch|aten|nn|optim)(\.\w+)*\._[A-Za-z]|from torch\S* import _")


def check(**trainer):
    work = TrainerWork({"model": own("sliced"), "data": own("sliced"), "trainer": trainer})
    return kind.check(work, evaluates=False, objectives={})


@pytest.mark.parametrize("package", ["data", "training", "fusion"])
def test_no_other_module_uses_a_private_name(package):
    files = (REPOSITORY / "dasktrain" / package).rglob("*.py")
    assert {file.name for file in files if PRIVATE.search(file.read_text())} <= {
        "torch_internals.py"
    }


@pytest.mark.parametrize(
    ("owner", "name"), [(torch, "_fused_sgd_"), (torch.compiler, "_is_compiling_flag")]
)
def test_only_fusing_is_refused_if_torch_lacks_one_of_its_names(monkeypatch, owner, name):
    check(fuse=2)
    monkeypatch.delitem(sys.modules, "dasktrain.fusion.torch_internals")
    monkeypatch.delattr(owner, name)

    check()
    with pytest.raises(SettingError, match=f"trainer.fuse.*{name}"):
        check(fuse=2)


def test_the_trainer_is_refused_if_torch_lacks_one_of_its_names(monkeypatch):
    monkeypatch.delattr(torch.nn.modules.batchnorm, "_BatchNorm")

    with pytest.raises(match="_BatchNorm"):
        check()


def test_an_optimizer_without_a_kernel_is_refused_only_for_fusing():
    check(optimizer="rmsprop")
    with pytest.raises(SettingError, match="cannot be fused"):
        check(optimizer="rmsprop", fuse=2)
