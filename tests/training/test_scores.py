"""A score describes the split, whatever the batches, the padding or the ignored targets are."""

import random

import pytest
import torch
from sklearn import metrics as sk
from torch.nn import functional

from dasktrain.errors import TrialError
from tests.training import scored

CLASS_METRICS = {
    "accuracy": ("accuracy", sk.accuracy_score),
    "balanced": ("balanced_accuracy", sk.balanced_accuracy_score),
    "macro": ({"type": "f1", "average": "macro"}, lambda *a: sk.f1_score(*a, average="macro")),
    "weighted": ({"type": "f1", "average": "weighted"}, lambda *a: sk.f1_score(*a, average="weighted")),
    "mae": ("mae", sk.mean_absolute_error),
}  # fmt: skip
ERROR_METRICS = {
    "mae": ("mae", sk.mean_absolute_error),
    "rmse": ("rmse", sk.root_mean_squared_error),
}


def own(name, **arguments):
    return {"type": f"tests.training.scored:{name}", **arguments}


def random_case(seed, processes):
    """The trial's keys, and the scores that torch and scikit-learn give for all rows at once."""
    draw = random.Random(seed)
    task = draw.choice(["classes"] * 4 + ["binary", "regression"])
    batch_size = draw.choice([1, 2, 3, 8, 64][processes - 1 :])
    rows = 24 + draw.choice([1, 1, 2, 5])  # often with a last batch of one
    loss = {"reduction": draw.choice(["mean", "mean", "sum"])}
    lengths, ignored, form, trainer = draw.choice([None, [5]]), None, "plain", {}
    if task == "classes":
        lengths = draw.choice([None, [5], [2, 7, 3], [4, 2, 6]])
        ignored = draw.choice([-100, -1, 0, 3, 255])
        loss |= {"ignore_index": ignored, "label_smoothing": draw.choice([0.0, 0.0, 0.2])}
        loss["weight"] = draw.choice([None, [1, 12, 0.5, 2], [1, 1, 0, 3]])
        if lengths:
            form = draw.choice(["plain", "classes second", "flattened"])
            trainer["loader"] = {"collate_fn": own("pad", label=ignored)}
            if scored.CLASSES in lengths and form != "flattened":  # the shape leaves a doubt
                trainer["class_axis"] = -1 if form == "plain" else 1
    if form == "plain" and not (lengths and task == "classes") and draw.random() < 0.5:
        form = "squeezed"
    about = {"seed": seed, "rows": rows, "task": task, "lengths": lengths, "ignored": ignored}
    outputs, targets = zip(*scored.samples(**about), strict=True)
    outputs = torch.cat([each.reshape(-1, each.shape[-1]) for each in outputs])
    targets = torch.cat([each.reshape(-1) for each in targets])
    if task == "classes":
        weight = loss["weight"] and torch.tensor(loss["weight"], dtype=torch.float32)
        expected = functional.cross_entropy(outputs, targets, **loss | {"weight": weight})
        name, predicted = "cross_entropy", outputs.argmax(1)
        targets, predicted = targets[targets != ignored], predicted[targets != ignored]
    elif task == "binary":
        expected = functional.binary_cross_entropy_with_logits(
            outputs[:, 0], targets.float(), **loss
        )
        name, predicted = "bce_with_logits", (outputs[:, 0] > 0).long()
    else:
        expected = functional.huber_loss(outputs[:, 0], targets, **loss)
        name, predicted = "huber", outputs[:, 0]
    metrics = dict(ERROR_METRICS if task == "regression" else CLASS_METRICS)
    if task != "regression":
        one = lambda *a: sk.f1_score(*a, labels=[1], average="macro", zero_division=0)  # noqa: E731
        metrics["one"] = ({"type": "f1", "positive": 1}, one)
    trainer |= {"epochs": 1, "batch_size": batch_size, "processes": processes}
    trainer |= {"loss": {"type": name, **loss}, "accumulate": draw.choice([1, 3])}
    trainer["metrics"] = {key: setting for key, (setting, _) in metrics.items()}
    scores = {key: score(targets, predicted) for key, (_, score) in metrics.items()}
    keys = {"trainer": trainer, "model": own("Fixed", form=form), "data": own("data", **about)}
    return keys, scores | {"loss": float(expected)}


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("seeds", "processes"), [(range(300), 1), *((range(n, n + 1), 2) for n in (1, 4, 7, 16))], ids=str)  # fmt: skip
def test_losses_and_metrics_are_those_of_the_whole_split(trial, seeds, processes):
    for seed in seeds:
        keys, expected = random_case(seed, processes)
        done = trial(**keys).run()
        both = {f"{split}_{k}": v for split in ("train", "val") for k, v in expected.items()}
        assert done.performance == pytest.approx(both, rel=1e-5), (seed, keys)
        assert all(each.isfinite().all() for each in done.weights.values()), (seed, keys)


@pytest.mark.parametrize("loss", [None, "cross_entropy"])
def test_outputs_with_their_classes_last_train_and_predict(trial, loss):
    settings = {"epochs": 8, "optimizer": {"lr": 0.1}, "loss": loss}
    done = trial(settings, model=own("copier"), data=own("tokens", length=6)).run()
    assert done.performance["val_accuracy"] == done.evaluate().performance["val_accuracy"] == 1
    assert done.record().predict(torch.tensor([[3, 1, 4]])) == [[3, 1, 4]]
    (row,) = done.record().predict(torch.tensor([[3, 1]]), probabilities=True)
    assert [max(each, key=each.get) for each in row] == [3, 1]


def test_where_the_class_axis_is_in_doubt_it_is_asked_for(trial):
    settings = {"epochs": 8, "optimizer": {"lr": 0.1}}
    keys = {"model": own("copier"), "data": own("tokens", length=10)}
    with pytest.raises(TrialError, match=r"second or last; set trainer\.class_axis"):
        trial(settings, **keys).run()
    assert trial(settings | {"class_axis": -1}, **keys).run().performance["val_accuracy"] == 1


@pytest.mark.parametrize("task", ["classes", "binary", "regression"])
@pytest.mark.parametrize("rows", [1, 5])
def test_a_model_that_squeezes_predicts_for_a_last_batch_of_one(trial, task, rows):
    about = {"seed": 0, "rows": 9, "task": task, "lengths": None, "ignored": None}
    inputs = torch.stack([outputs for outputs, _ in scored.samples(**about)])[:rows]
    plain, squeezing = (
        trial({"epochs": 1, "batch_size": 4}, model=own("Fixed", form=form), data=own("data", **about)).run().record()
        for form in ("plain", "squeezed")
    )  # fmt: skip
    assert squeezing.predict(inputs) == plain.predict(inputs)
    assert len(plain.predict(inputs)) == rows


def test_batch_norm_takes_a_last_batch_of_one_but_not_batches_of_one(trial):
    keys = {"model": {"type": "tests.training.project:net", "noisy": True}}
    done = trial({"epochs": 2, "batch_size": 23}, **keys).run()  # 70 rows
    assert done.weights["1.num_batches_tracked"] in (3, 6)
    with pytest.raises(TrialError, match=r"raise trainer\.batch_size"):
        trial({"batch_size": 1}, **keys).run()


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_frozen_part_stays_in_eval_mode_while_nothing_in_it_trains(trial, pretrained):
    settings = {"epochs": 3, "weights": "last", "checkpoint_seconds": 0}
    model = own("Backbone", pretrained=pretrained)
    weights = trial(settings, model=model).run().weights
    assert not weights["body.1.running_mean"].any()
    assert weights["head.0.num_batches_tracked"] == 9
    thawing = trial(settings | {"callbacks": [own("ThawAt", epoch=3)]}, model=model)
    assert thawing.run_with_kills([3]).weights["body.1.num_batches_tracked"] == 3


@pytest.mark.parametrize("start", [0, 1])
def test_a_warm_up_for_batches_is_not_stepped_by_epoch_unasked(trial, start):
    settings = {"epochs": 2, "scheduler": own("warm_up", warmup_steps=4, start=start)}
    with pytest.raises(TrialError, match=r"set trainer\.scheduler_interval to batch"):
        trial(settings).run()
    for interval in ("batch", "epoch"):
        assert trial(settings | {"scheduler_interval": interval}).run().reports[1]["lr"] > 0


def test_a_tagger_is_told_its_classes_and_not_its_length(trial):
    done = trial(
        {"epochs": 8, "optimizer": {"lr": 0.1}}, model=own("tagger"), data=own("tags")
    ).run()
    assert done.weights["weight"].shape == (10, 4)
    assert done.performance["val_accuracy"] == 1
