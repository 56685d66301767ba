"""What a trial reports and saves, and the forms of data that it takes."""

import csv
import json
import math
import re
import subprocess
import sys

import pytest
import torch
from sklearn import metrics as reference
from torch import nn

from dasktrain.errors import Pruned, TrialError
from tests.training import project
from tests.training.project import own

QUICK = {"epochs": 3, "optimizer": {"lr": 0.03}}
SCORE = {"val_score": "max"}


def scripted(*values):
    return {"epochs": len(values), "callbacks": [own("Scripted", values=list(values))]}


def stats_of(trial):
    return json.loads((trial.folder / "stats.json").read_text())


def history_of(trial):
    return list(csv.DictReader((trial.folder / "history.csv").read_text().splitlines()))


def outputs_on(trial, inputs):
    with torch.no_grad():
        return trial.record().load_model()(inputs)


@pytest.mark.parametrize(
    ("settings", "saved", "epochs"),
    [
        ({}, 2, 6),
        ({"weights": "last"}, 6, 6),
        ({"early_stopping": {"patience": 2}}, 2, 4),
        ({"early_stopping": {"patience": 2}, "weights": "last"}, 4, 4),
        ({"early_stopping": {"patience": 2, "min_delta": 5}}, 2, 3),
        ({"early_stopping": {"patience": 9}}, 2, 6),
        ({"early_stopping": {"patience": 1, "metric": "val_score", "mode": "min"}}, 2, 2),
        ({"early_stopping": {"patience": 1}, "validate_every": 2}, 2, 4),
        ({"stages": [{"epochs": 3}, {"epochs": 3}]}, 5, 6),
    ],
)
def test_performance_describes_the_saved_weights(trial, settings, saved, epochs):
    done = trial(QUICK | scripted(1, 5, "nan", 2, 4, 3) | settings, objectives=SCORE).run()
    inputs, targets = project.blobs()["val"]
    loss = nn.functional.cross_entropy(outputs_on(done, inputs), targets).item()
    assert done.performance["val_loss"] == pytest.approx(loss, rel=1e-6)
    assert done.performance["val_loss"] == float(history_of(done)[saved - 1]["val_loss"])
    assert (stats_of(done)["saved_epoch"], stats_of(done)["epochs"]) == (saved, epochs)
    assert [row["epoch"] for row in done.reports if row["last"]] == [epochs]


def test_an_objective_that_is_never_finite_keeps_the_last_weights(trial):
    done = trial(scripted("nan", "inf"), objectives=SCORE).run()
    assert math.isnan(done.performance["val_score"])
    assert stats_of(done)["saved_epoch"] == 2
    assert stats_of(done)["performance"]["val_score"] is None


def test_the_files_of_a_trial(trial):
    done = trial(QUICK | {"callbacks": [own("Shrink")]}).run()
    assert sorted(path.name for path in done.folder.iterdir()) == [
        *("batches.txt", "best.zip", "checkpoint.zip", "graph.txt"),
        *("history.csv", "model.json", "stats.json"),
    ]
    assert (done.folder / "batches.txt").read_text() == "9"
    assert "Linear(in_features=4, out_features=16" in (done.folder / "graph.txt").read_text()
    stats = stats_of(done)
    assert (stats["parameters"], stats["steps"]) == (4 * 16 + 16 + 16 * 3 + 3, 9)
    assert stats["performance"] == done.performance
    assert [row["lr"] for row in history_of(done)] == ["0.03"] * 3
    assert set(done.performance) == {
        *("train_loss", "train_accuracy", "train_batches", "val_loss", "val_accuracy")
    }


def test_class_metrics_match_scikit_learn_on_every_split(trial):
    metrics = {
        "accuracy": "accuracy",
        "balanced": "balanced_accuracy",
        "f1": "f1",
        "weighted_f1": {"type": "f1", "average": "weighted"},
        "errors": own("errors"),
        "top": own("highest_output"),
    }
    splits = ["train", "val", "val_hard", "test", "test_noisy"]
    done = trial(QUICK | {"metrics": metrics}, data=own("blobs", splits=splits)).run()
    assert {name.rpartition("_")[0] for name in done.performance if name.endswith("_loss")} == {
        *("train", "val", "val_hard")
    }
    scored = done.evaluate()
    assert not any(name.startswith("train") for name in scored.performance)
    torch.testing.assert_close(scored.weights, done.weights, atol=0, rtol=0)
    for split in splits[1:]:
        inputs, truth = project.blobs(splits=splits)[split]
        outputs = outputs_on(done, inputs)
        guess = outputs.argmax(1)
        assert {name: scored.performance[f"{split}_{name}"] for name in metrics} == pytest.approx(
            {
                "accuracy": reference.accuracy_score(truth, guess),
                "balanced": reference.balanced_accuracy_score(truth, guess),
                "f1": reference.f1_score(truth, guess, average="macro"),
                "weighted_f1": reference.f1_score(truth, guess, average="weighted"),
                "errors": int((truth != guess).sum()),
                "top": float(outputs.max()),
            }
        )
        matrix = reference.confusion_matrix(truth, guess)
        assert stats_of(scored)["classes"][split]["1"] == {
            "rows": matrix[1].sum(),
            "predicted": matrix[:, 1].sum(),
            "correct": matrix[1, 1],
        }


@pytest.mark.parametrize("sigmoid", [False, True])
def test_binary_metrics(trial, sigmoid):
    settings = QUICK | {"metrics": ["accuracy", "f1"], "loss": "bce" if sigmoid else None}
    model = own("net", outputs=1, sigmoid=sigmoid)
    done = trial(settings, model=model, data=own("blobs", task="binary")).run()
    inputs, truth = project.blobs("binary")["val"]
    guess = outputs_on(done, inputs)[:, 0] > (0.5 if sigmoid else 0)
    assert done.performance["val_accuracy"] == pytest.approx(reference.accuracy_score(truth, guess))
    assert done.performance["val_f1"] == pytest.approx(reference.f1_score(truth, guess))


def test_regression_metrics(trial):
    done = trial(QUICK, model="mlp", data=own("blobs", task="regression")).run()
    inputs, truth = project.blobs("regression")["val"]
    guess = outputs_on(done, inputs)[:, 0]
    assert done.performance["val_mae"] == pytest.approx(reference.mean_absolute_error(truth, guess))
    assert done.performance["val_rmse"] ** 2 == pytest.approx(done.performance["val_loss"])
    assert done.performance["val_rmse"] < truth.std() / 2


def test_sums_span_more_batches_than_are_held_at_once(trial):
    done = trial({"epochs": 1, "loader": {"val": {"batch_size": 1}}}, data=own("blobs", count=300))
    inputs, truth = project.blobs(count=300)["val"]
    guess = outputs_on(done.run(), inputs).argmax(1)
    assert done.performance["val_accuracy"] == pytest.approx(reference.accuracy_score(truth, guess))


def test_a_label_that_the_loss_ignores_is_not_scored(trial):
    done = trial(QUICK | {"loss": {"type": "cross_entropy", "ignore_index": 2}}).run()
    inputs, truth = project.blobs()["val"]
    right = (outputs_on(done, inputs).argmax(1) == truth)[truth != 2]
    assert done.performance["val_accuracy"] == pytest.approx(right.double().mean().item())


def test_the_users_own_predictions(trial):
    done = trial(QUICK | {"predict": own("always_two")}).run()
    share = (project.blobs()["val"][1] == 2).double().mean().item()
    assert done.performance["val_accuracy"] == pytest.approx(share)


@pytest.mark.parametrize("form", project.FORMS)
def test_every_form_of_data_gives_the_same_weights(trial, form):
    settings = QUICK | {"loader": {"shuffle": False}}
    model = own("TwoInputs" if form in ("named", "named_pair", "triple") else "net")
    done = trial(settings, model=model, data=own("blobs", form=form)).run()
    plain = trial(settings).run()
    torch.testing.assert_close(done.weights, plain.weights)
    assert done.performance == pytest.approx(plain.performance)


def test_transforms_reach_their_own_split(trial):
    transforms = {
        "transform": {"all": own("Scale", by=3), "val": own("Scale", by=2)},
        "target_transform": {"val": own("next_class")},
    }
    done = trial(QUICK | transforms).run()
    scores = done.evaluate().performance
    for split, scale, shift in (("val", 2, 1), ("test", 3, 0)):
        inputs, truth = project.blobs()[split]
        loss = nn.functional.cross_entropy(outputs_on(done, scale * inputs), (truth + shift) % 3)
        assert scores[f"{split}_loss"] == pytest.approx(loss.item())


def test_a_collate_function(trial):
    collated = trial(QUICK | {"loader": {"collate_fn": own("doubled_collate")}}).run()
    assert (
        collated.performance == trial(QUICK | {"transform": own("Scale", by=2)}).run().performance
    )


@pytest.mark.parametrize(
    ("loader", "steps"),
    [({}, 5), ({"drop_last": True}, 4), ({"train": {"sampler": own("even_rows")}}, 3)],
)
def test_loader_arguments_shape_training_alone(trial, loader, steps):
    stats = stats_of(trial({"epochs": 1, "batch_size": 16, "loader": loader}).run())
    assert stats["steps"] == steps
    assert sum(counts["rows"] for counts in stats["classes"]["val"].values()) == 70


def test_a_split_taken_from_train_is_the_same_for_every_trial(trial):
    def held_out(**more):
        done = trial({"epochs": 1, "val_split": 0.3}, data=own("blobs", splits=["train"]), **more)
        assert done.run().evaluate().performance["val_loss"] == done.performance["val_loss"]
        data = done.cache["divided"][1]
        train, val = data.train[0].rows.tolist(), data.held_out[0].rows.tolist()
        assert (len(val), sorted(train + val)) == (21, list(range(70)))
        return val

    assert held_out(seed=1) == held_out(seed=2)


def test_no_rows_are_held_out_unless_something_needs_them(trial):
    data = own("blobs", splits=["train"], count=80)
    settings = {"epochs": 1, "batch_size": 8}
    assert stats_of(trial(settings, data=data).run())["steps"] == 8
    assert (
        stats_of(trial(settings, data=data, objectives={"train_loss": "min"}).run())["steps"] == 10
    )


def test_validating_and_logging_change_no_weight(trial, capsys):
    settings = QUICK | {"weights": "last", "transform": own("jitter")}
    model = own("net", noisy=True)
    seldom = trial(settings | {"validate_every": 9, "log_every": 4}, model=model).run()
    logged = re.findall(r"epoch (\d), batch (\d): loss", capsys.readouterr().out)
    assert logged == [("2", "1"), ("3", "2")]  # an epoch has three steps
    assert [bool(row["val_loss"]) for row in history_of(seldom)] == [False, False, True]
    torch.testing.assert_close(seldom.weights, trial(settings, model=model).run().weights)


def test_a_callback_stops_the_trial(trial):
    done = trial({"validate_every": 5, "callbacks": [own("StopAt", step=4)]}).run()
    assert [(row["epoch"], row["last"]) for row in done.reports] == [(2, True)]


def test_a_pruned_trial_keeps_its_history_and_saves_no_model(trial):
    pruned = trial(prune_at=2)
    with pytest.raises(Pruned):
        pruned.run()
    assert (len(history_of(pruned)), pruned.weights) == (2, None)


def test_a_smoke_trial_takes_a_few_batches(trial):
    stats = stats_of(trial({"batch_size": 4}, smoke=True).run())
    assert (stats["epochs"], stats["steps"]) == (1, 3)


def test_starting_from_the_parent(trial):
    parent = trial(QUICK).run()
    child = trial({"epochs": 1, "optimizer": {"lr": 0}}, parent=parent.record(), seed=99).run()
    torch.testing.assert_close(child.weights, parent.weights)
    with pytest.raises(TrialError, match=r"(?s)do not fit the model.*size mismatch"):
        trial(model=own("net", outputs=4), parent=parent.record()).run()


@pytest.mark.parametrize("form", ["pair", "dataset"])
def test_a_factory_asks_about_the_data_and_is_loaded_without_it(trial, form):
    record = trial(QUICK, model=own("asking"), data=own("blobs", form=form)).run().record()
    record.desc["data"] = own("never_called")
    state = torch.get_rng_state()
    model = record.load_model()
    assert (model.told, model.training) == (((4,), [0, 1, 2], None), False)
    inputs = project.blobs()["val"][0]
    guesses = record.predict(inputs.double().numpy())
    assert guesses == model(inputs).argmax(1).tolist()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_near_full_precision_but_not_the_same(trial, precision):
    mixed, full = trial(QUICK | {"precision": precision}).run(), trial(QUICK).run()
    assert mixed.weights["0.weight"].dtype == torch.float32
    assert 0 < abs(mixed.performance["val_loss"] - full.performance["val_loss"]) < 0.02


def test_a_compiled_model_is_saved_under_its_own_names(trial):
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = trial(QUICK | {"compile": {"backend": "eager"}}).run()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    torch.testing.assert_close(compiled.weights, trial(QUICK).run().weights)


def test_adversarial_training_withstands_the_attack_that_breaks_a_plain_model(trial):
    attack = {"adversarial": {"eps": 0.3, "steps": 5}}
    settings = {"epochs": 8, "optimizer": {"lr": 0.02}, "weights": "last"}
    arguments = {"model": {"type": "mlp", "depth": 0}, "data": own("brittle")}
    plain = trial(settings, **arguments).run().evaluate(trainer=attack).performance
    robust = trial(settings | attack, **arguments).run().evaluate().performance
    assert plain["test_accuracy"] > 0.95
    assert plain["test_adversarial_accuracy"] < 0.2
    assert robust["test_adversarial_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("settings", "more", "message"),
    [
        ({}, {"data": own("returning", what="nan")}, r"loss is not finite \(nan\) in epoch 1"),
        (
            {"optimizer": {"type": "sgd", "lr": 1e9}},
            {"model": own("net", outputs=1), "data": own("blobs", task="regression")},
            "loss is not finite",
        ),
        ({}, {"data": own("returning", what="tuple")}, "returned a tuple; it must return a map"),
        ({}, {"data": own("returning", what="no_train")}, 'no split "train", only: training'),
        ({}, {"data": own("returning", what="uneven")}, r"differ in length: \[20, 19\]"),
        ({}, {"data": own("returning", what="empty")}, "train has no rows"),
        ({}, {"data": own("returning", what="loader")}, "is a DataLoader; give a Dataset"),
        ({}, {"data": own("returning", what="words")}, "only numbers"),
        ({}, {"data": own("returning", what="no_target")}, "keys x, kind; its target must be"),
        ({}, {"model": own("blobs")}, "returned a dict, not a torch.nn.Module"),
        ({}, {"model": "lstm"}, "asks for vocabulary, which this data does not have"),
        ({}, {"model": own("net", outputs=1)}, "targets are not 0 or 1; for regression set"),
        ({}, {"data": own("blobs", task="regression")}, "no default loss fits outputs"),
        ({}, {"model": own("net", outputs=2)}, "a target is 2, but the model has only 2 outputs"),
        ({"loss": "mse"}, {}, r"MSELoss cannot compare outputs of shape \[32, 3\]"),
        ({"val_split": 0.1}, {}, "val_split has no effect"),
        ({"stages": [{}] * 3}, {"data": own("blobs", stages=2)}, "3 entries.*2 data sets"),
        ({"loader": {"tset": {"batch_size": 2}}}, {}, 'loader.tset: .* did you mean "test"'),
        ({"loader": {"drop_last": True}, "batch_size": 99}, {}, "no batch of 99 from 70 rows"),
        ({"loader": {"shuffle": True}}, {"data": own("blobs", form="stream")}, "be shuffled"),
        ({"adversarial": {"eps": 0.1, "range": [0, 1]}}, {}, "but the inputs reach from -"),
        ({}, {"objectives": {"val_mae": "min"}}, 'no metric "val_mae"; there are: train_acc'),
        ({"device": "cuda"}, {}, "the trial has no GPU"),
    ],
)
def test_a_failure_names_its_cause(trial, settings, more, message):
    with pytest.raises(TrialError, match=message):
        trial(settings, **more).run()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_cannot_use_is_never_replaced_by_the_cpu(trial):
    with pytest.raises(TrialError, match=r"was given 1 GPU.*(without CUDA|cannot use them)"):
        trial(gpus=1).run()
    assert stats_of(trial({"device": "cpu", "epochs": 1}, gpus=1).run())["device"] == "cpu"


def test_importing_the_trainer_leaves_a_process_that_can_be_forked():
    script = (
        "import sys, threading, torch, dasktrain.training.entry\n"
        "print(threading.active_count(), torch.cuda.is_initialized(),"
        " {'pandas', 'PIL', 'dask', 'distributed'} & set(sys.modules))"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout == "1 False set()\n"
