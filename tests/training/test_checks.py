"""What is refused before any work, and with which words."""

import inspect
import re

import pytest
import torch
from pydantic import ValidationError

from dasktrain.errors import SettingError
from dasktrain.spec.schema.data import check_builtin, data_paths
from dasktrain.spec.schema.settings import explain
from dasktrain.spec.schema.trainer import Trainer
from dasktrain.training.checks import check_desc, references
from dasktrain.training.optim.optimizers import OPTIMIZERS, SCHEDULERS
from dasktrain.training.scoring.losses import LOSSES
from tests.training.project import own
from tests.training.test_resume import OPTIONS

NEVER = own("never_called")


def check(trainer=None, *, evaluate=False, objectives=None, **desc):
    desc = {"model": NEVER, "data": NEVER, "trainer": trainer or {}, **desc}
    check_desc(desc, evaluate=evaluate, objectives=objectives or {"val_loss": "min"})


@pytest.mark.parametrize(
    ("trainer", "key", "words"),
    [
        ({"epoch": 1}, "epoch", 'did you mean "epochs"'),
        ({"epochs": 0}, "epochs", "greater than or equal to 1"),
        ({"epochs": 1.5}, "epochs", "whole number"),
        ({"val_split": 1}, "val_split", "less than 1"),
        ({"precision": "bf-16"}, "precision", 'did you mean "bf16"'),
        ({"early_stopping": {"patiense": 1}}, "early_stopping.patiense", '"patience"'),
        ({"adversarial": {"steps": 1}}, "adversarial.eps", "is required"),
        ({"adversarial": {"eps": 1, "range": [1, 0]}}, "adversarial.range", "low below high"),
        ({"scheduler_interval": "batch"}, "scheduler_interval", "no effect without a scheduler"),
        ({"processes": 4, "batch_size": 2}, "processes", "more than the 2 rows"),
        ({"metrics": ["f1", "f1"]}, "metrics.1", "comes twice"),
        ({"loader": {"workers": 2}}, "loader.workers", '"num_workers"'),
        ({"loader": {"batch_size": 2}}, "loader.batch_size", "use trainer.batch_size"),
        ({"loader": {"prefetch_factor": 2}}, "loader.prefetch_factor", "without num_workers"),
        ({"loader": {"val": {"drop_last": True}}}, "loader.val.drop_last", "only for train"),
        ({"loader": {"sampler": "a:b", "shuffle": True}}, "loader.shuffle", "with a sampler"),
        ({"stages": [{}, {"epoch": 1}]}, "stages.1.epoch", 'did you mean "epochs"'),
        ({"stages": [{"precision": "bf16"}]}, "stages.0.precision", "applies to all stages"),
        ({"stages": {"1": {}}}, "stages", "count from 0"),
    ],
)
def test_the_settings_refuse(trainer, key, words):
    with pytest.raises(ValidationError) as caught:
        Trainer.model_validate(trainer)
    path, problem = next(explain(caught.value, trainer))
    assert ".".join(map(str, path)) == key
    assert words in problem


@pytest.mark.parametrize("option", OPTIONS)
def test_settings_with_their_defaults_filled_in_mean_the_same(option):
    trainer = Trainer.model_validate(OPTIONS[option])
    assert Trainer.model_validate(trainer.model_dump(mode="json")) == trainer


def test_stages_merge_as_the_layers_of_a_pipeline_do():
    shared = {"optimizer": {"lr": 0.5}, "clip_norm": 1, "loader": {"num_workers": 2}}
    stages = {
        "1": {"optimizer": {"type": "sgd"}, "clip_norm": None, "loader": {"num_workers": 0}},
        "0": {"optimizer": {"type": "adam", "eps": 0.1}},
    }
    first, second = Trainer.model_validate(shared | {"stages": stages}).by_stage()
    assert (first.optimizer.arguments, first.clip_norm) == ({"lr": 0.5, "eps": 0.1}, 1)
    assert (second.optimizer.arguments, second.clip_norm) == ({}, None)
    assert [stage.loader_of("val").num_workers for stage in (first, second)] == [2, 0]


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"optimizer": "adm"}, 'optimizer: .* did you mean "adam"'),
        ({"optimizer": {"learning_rate": 1}}, "optimizer.learning_rate: Adam has no such"),
        ({"optimizer": {"lr": -1}}, "optimizer: torch refuses .* learning rate"),
        ({"optimizer": {"lr": "fast"}}, "optimizer.lr: must be a number"),
        ({"optimizer": "lbfgs", "precision": "fp16"}, "precision: LBFGS cannot use fp16"),
        ({"loss": "cross_entrpy"}, 'loss: .* did you mean "cross_entropy"'),
        ({"loss": {"type": "mse", "reduction": "none"}}, "loss.reduction: must be mean or sum"),
        ({"loss": own("scaled_loss")}, "loss.by: is required"),
        ({"scheduler": "step"}, "scheduler.step_size: is required by StepLR"),
        ({"scheduler": {"type": "cosine", "t_max": 1}}, 'scheduler.t_max: .*"T_max"'),
        ({"scheduler": {"type": "cosine", "monitor": "val_loss"}}, "scheduler.monitor: has no eff"),
        (
            {"scheduler": {"type": "plateau", "monitor": "val_los"}},
            'scheduler.monitor: .*"val_loss"',
        ),
        ({"scheduler": "plateau", "scheduler_interval": "batch"}, "scheduler_interval: must be ep"),
        ({"scheduler": "sequential"}, "scheduler.schedulers: must be a list"),
        (
            {"optimizer": {"lr": 0.1}, "scheduler": {"type": "one_cycle", "max_lr": 1}},
            "scheduler.max_lr: overwrites trainer.optimizer.lr",
        ),
        ({"metrics": ["acuracy"]}, 'metrics.acuracy: .* did you mean "accuracy"'),
        ({"metrics": [{"type": "f1", "average": "mean"}]}, "metrics.f1.average: unknown value"),
        ({"metrics": ["accuracy"], "loss": "mse"}, "metrics.accuracy: needs classes"),
        ({"metrics": ["adversarial_accuracy"]}, "metrics.adversarial_accuracy: needs an attack"),
        ({"metrics": [own("halving")]}, "metrics.halving: halving is called with 2 value"),
        ({"early_stopping": {"metric": "val_f1"}}, "early_stopping.metric: .* add f1 to"),
        ({"early_stopping": {"metric": "test_loss"}}, "early_stopping.metric: training scores"),
        (
            {"early_stopping": {"metric": "val_errors"}, "metrics": [own("errors")]},
            "early_stopping.mode: is required for val_errors",
        ),
        ({"predict": "argmax"}, "predict: .* write it as module:attribute"),
        ({"transform": {"train": own("jiter")}}, 'transform.train: .* did you mean "jitter"'),
        ({"transform": "no_such_module:f"}, "transform: cannot import"),
        ({"callbacks": [own("Misspelt")]}, 'callbacks.Misspelt: on_epoch_ends .*"on_epoch_end"'),
        ({"callbacks": [own("Scale", by=1)]}, "callbacks.Scale: has none of the hooks"),
        ({"compile": {"backend": "inducter"}}, 'compile.backend: .*"inductor"'),
        ({"stages": [{}, {"optimizer": "adm"}]}, "stages.1.optimizer: "),
    ],
)
def test_a_wrong_trainer_is_refused(trainer, message):
    with pytest.raises(SettingError, match=f"^trainer.{message}"):
        check(trainer)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"objectives": {"val_acc": "max"}}, 'objectives.val_acc: .* did you mean "val_accuracy"'),
        ({"objectives": {"loss": "min"}}, 'objectives.loss: .* did you mean "val_loss"'),
        ({"objectives": {"test_loss": "min"}}, "objectives.test_loss: training scores only"),
        ({"objectives": {"train_loss": "min"}, "evaluate": True}, "does not score train"),
        ({"objectives": {"val_accuracy": "max"}, "trainer": {"loss": "mse"}}, "reports no"),
        ({"model": own("never_called", sise=1)}, 'model.sise: .* did you mean "size"'),
        ({"data": own("returning")}, "data.what: is required"),
        ({"model": "mpl"}, 'model: .* did you mean "mlp"'),
        ({"model": {"type": "cnn", "widht": 1}}, 'model.widht: .* did you mean "width"'),
        ({"data": {"type": "csv", "path": "a.csv"}}, "data.target: is required"),
        ({"data": {"type": "images", "path": "a", "encoding": "utf-8"}}, "data.encoding: has no"),
        ({"data": {"type": "images", "path": "a", "target": "b"}}, "data.target: has no effect"),
        ({"data": {"type": "images", "path": "list.csv"}}, "data: add root"),
        ({"data": {"type": "text", "path": "a", "encoding": "x"}}, "data.encoding: unknown"),
        (
            {"data": {"type": "text", "path": "a"}, "model": "cnn"},
            "cannot read text data; use lstm",
        ),
        (
            {"data": {"type": "text", "path": "a"}, "evaluate": True}
            | {"objectives": {"test_loss": "min"}},
            'no split "test"; add data.splits.test or data.test_split',
        ),
    ],
)
def test_a_wrong_desc_is_refused(arguments, message):
    with pytest.raises(SettingError, match=message):
        check(**arguments)


def test_every_class_of_torch_has_a_plain_name():
    for catalogue, module, base in (
        (OPTIMIZERS, torch.optim, torch.optim.Optimizer),
        (SCHEDULERS, torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler),
        (LOSSES, torch.nn, torch.nn.modules.loss._Loss),
    ):
        classes = [each for name, each in vars(module).items() if name[0] != "_"]
        classes = [
            c for c in classes if inspect.isclass(c) and issubclass(c, base) and c is not base
        ]
        assert len(classes) > 12
        for cls in classes:
            snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()
            assert catalogue.find("key", snake) is cls


def test_the_references_of_a_desc():
    trainer = {
        "scheduler": {"type": "lambda", "lr_lambda": "a:rate"},
        "metrics": ["f1", "score@12ab"],
        "loader": {"val": {"collate_fn": "a:collate"}},
        "transform": {"type": "a:flip", "inner": {"type": "not:ours"}},
        "stages": [{}, {"loss": "b:loss"}],
    }
    found = references({"model": "mlp", "data": {"type": "a:load", "x": "c:d"}, "trainer": trainer})
    assert found == ["a:collate", "a:flip", "a:load", "a:rate", "b:loss", "score@12ab"]


@pytest.mark.parametrize(
    ("data", "paths"),
    [
        ({"type": "a:load", "path": "x"}, []),
        (
            {"type": "csv", "path": "a.csv", "target": "y", "splits": {"test": "b.csv"}},
            [("data.path", "a.csv"), ("data.splits.test", "b.csv")],
        ),
        ({"type": "images", "path": "p"}, [("data.path", "p")]),
        ({"type": "images", "path": "p/m.csv"}, [("data.path", "p/m.csv"), ("data.path", "p")]),
        (
            {"type": "text", "path": "m.csv", "root": "r", "vectors": "v"},
            [("data.path", "m.csv"), ("data.root", "r"), ("data.vectors", "v")],
        ),
    ],
)
def test_the_paths_that_data_names(data, paths):
    check_builtin({"data": data})
    assert data_paths(data) == paths
