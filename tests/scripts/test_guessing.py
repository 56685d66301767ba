"""What `init` makes of a script's source, with no cluster."""

import pytest

from dasktrain.scripts.init.facts import facts_of
from dasktrain.scripts.init.pipeline import pipeline_text
from dasktrain.scripts.scores.values import LineReader
from dasktrain.spec.load.yaml_file import read_text


@pytest.fixture
def script(tmp_path):
    return tmp_path / "fit.py"


@pytest.mark.parametrize(
    "source",
    [
        'print(f"batch 3 loss: {other}"); print(f"Validation loss: {score}")',
        'print(f"Epoch 1 Train loss: {other} Val loss: {score}")',
        'print(f"train loss: {score}")',
        'print("epoch", 1, "val_loss", score)',
        'dict(help="epochs without a better val loss"); print(f"val loss: {score}")',
        'print(f"loss: {other} val_acc: {score}"); print(f"best val loss: {other}")',
        'history = {"val_loss": []}; print(f"Val Loss: {score}")',
        'print({"loss": other, "val/loss": score})',
    ],
)
def test_the_objective_is_the_score_that_the_script_prints(script, capsys, source):
    script.write_text(source)
    (step,) = read_text(pipeline_text(script, facts_of(script)), "pipeline").data["steps"]
    (objective,) = step["objectives"]
    reader = LineReader([objective], step["command"].get("patterns", {}))
    exec(source, {"score": 0.41, "other": 9.5})
    read = [reader.read(line).metrics for line in capsys.readouterr().out.splitlines()]
    assert [metrics[objective] for metrics in read if objective in metrics] == [0.41]


@pytest.mark.parametrize(
    ("main", "group", "options"),
    [
        ("names: {0: cat}\nclip: .inf", "", {"names.0": "cat", "clip": float("inf")}),
        ("defaults: [optim: adam, _self_]\noptim: {wd: 1}", "lr: 2\nwd: 3", {"optim.lr": 2, "optim.wd": 1}),
        ("defaults: [optim: adam]", "# @package _global_\nlr: 2", {"lr": 2}),
        ("defaults: [optim@solver: adam]\nhydra: {run: {dir: .}}", "lr: 2", {"solver.lr": 2}),
    ],
)  # fmt: skip
def test_hydras_options_have_the_names_that_hydra_gives_them(script, main, group, options):
    script.write_text('@hydra.main(config_path=".", config_name="main")\ndef fit(config): ...')
    script.with_name("main.yaml").write_text(main)
    script.with_name("optim").mkdir()
    (script.parent / "optim/adam.yaml").write_text(group)
    assert facts_of(script).options == options


def test_a_script_that_starts_its_own_ranks_gets_no_torchrun(script):
    script.write_text("dist.init_process_group()\nmp.spawn(main)")
    assert not facts_of(script).needs_ranks


@pytest.mark.parametrize(
    "source",
    [
        'print(f"epoch 1 train_loss: {other} test_acc: {score}")',
        'print(f"Test Loss: {score}")',
        'log({"testing/accuracy": score, "loss": other})',
        'print("Test set: Average loss: {:.4f}".format(score))',
        'print(f"Test Error: Accuracy: {other}%, Avg loss: {score}")',
        'print(f"loss: {other} test_f1: {score}")',
    ],
)
def test_the_user_has_to_choose_a_test_score(script, source):
    script.write_text(source)
    text = pipeline_text(script, facts_of(script))
    (step,) = read_text(text, "pipeline").data["steps"]
    assert "objectives" not in step
    assert "# objectives: {" in text


@pytest.mark.parametrize(
    ("source", "objectives"),
    [
        ('w.add_scalar("Loss/train", a, n); w.add_scalar("Loss/val", b, n)', {"Loss/val": "min"}),
        ('print(f"loss: {a}"); wandb.log({"loss": a, "val/f1": b})', {"val/f1": "max"}),
        ("scores = dict(val_mae=a); run.log(scores)", {"val_mae": "min"}),
        ('mlflow.log_metric(key="val auc", value=a)', {"val auc": "max"}),
        ('self.log("train_loss", a); self.log("val_acc", b)', {"val_acc": "max"}),
        ('w.add_scalar("losses/value_loss", a); w.add_scalar("charts/episodic_return", b)', {"charts/episodic_return": "max"}),
        ('w.add_scalar("Loss/train", a); w.add_scalar("Accuracy/test", b)', None),
    ],
)  # fmt: skip
def test_a_score_that_is_only_logged_is_found(script, source, objectives):
    script.write_text(source)
    (step,) = read_text(pipeline_text(script, facts_of(script)), "pipeline").data["steps"]
    assert step.get("objectives") == objectives
    assert "patterns" not in step["command"]


@pytest.mark.parametrize(
    ("source", "args"),
    [
        ("defaults = {'lr': 2}\nwith wandb.init(config=defaults) as run: fit(run.config)", "wandb"),
        ("wandb.init(config=dict(lr=2)); fit(wandb.config.lr)", "wandb"),
        ("p.add_argument('--lr', default=2); wandb.init(config=args); fit(wandb.config)", None),
    ],
)
def test_a_script_that_reads_only_wandb_config_gets_its_params_there(script, source, args):
    script.write_text(source)
    (step,) = read_text(pipeline_text(script, facts_of(script)), "pipeline").data["steps"]
    assert step["command"].get("args") == args
    assert step["space"] == {"params.lr": {"loguniform": [0.2, 20]}}
