"""Each option gives the weights of the loop that one would write by hand."""

import itertools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedule

from dasktrain.seeds import derive_seed
from dasktrain.training.optim import quick_adam
from tests.training import project
from tests.training.project import own

pytestmark = pytest.mark.filterwarnings("error:Detected call of `lr_scheduler")

EPOCHS, SIZE, SEED = 3, 16, 7
BASE = {"epochs": EPOCHS, "batch_size": SIZE, "weights": "last"}
SGD = {"type": "sgd", "lr": 0.1}


def sgd(parameters):
    return optim.SGD(parameters, lr=0.1)


def start(**arguments):
    torch.manual_seed(SEED)
    return project.net(**arguments)


def by_hand(
    model,
    make_optimizer=sgd,
    *,
    data=None,
    epochs=range(1, EPOCHS + 1),
    size=SIZE,
    loss=nn.functional.cross_entropy,
    make_scheduler=None,
    interval="epoch",
    before_step=None,
    prepare=None,
):
    data = data or project.blobs()
    inputs, targets = data["train"]
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler and make_scheduler(optimizer)
    for epoch in epochs:
        torch.manual_seed(derive_seed(SEED, "epoch", epoch))
        for rows in torch.randperm(len(inputs)).split(size):
            x, y = inputs[rows], targets[rows]
            x = prepare(x, y) if prepare else x

            def closure(x=x, y=y):
                optimizer.zero_grad()
                value = loss(model(x), y)
                value.backward()
                if before_step:
                    before_step(model.parameters())
                return value

            optimizer.step(closure)
            if scheduler and interval == "batch":
                scheduler.step()
        if scheduler and interval == "epoch":
            scheduler.step()
        if scheduler and interval == "metric":
            scheduler.step(loss(model(data["val"][0]), data["val"][1]).item())
    return model


def assert_same(trial, model):
    torch.testing.assert_close(trial.run().weights, model.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({}, optim.Adam),
        ({"lr": 0.01, "betas": [0, 0.9]}, lambda p: optim.Adam(p, 0.01, (0.0, 0.9))),
        ({"type": "sgd", "lr": 1}, lambda p: optim.SGD(p, 1.0)),
        (
            SGD | {"momentum": 0.9, "nesterov": True},
            lambda p: optim.SGD(p, 0.1, 0.9, nesterov=True),
        ),
        ({"type": "adamw", "weight_decay": 0.5}, lambda p: optim.AdamW(p, weight_decay=0.5)),
        ({"type": "lbfgs", "max_iter": 3, "lr": 0.1}, lambda p: optim.LBFGS(p, 0.1, max_iter=3)),
        ("torch.optim:RMSprop", optim.RMSprop),
        (own("last_layer_sgd", lr=0.1), lambda p: sgd(list(p)[-2:])),
        *[
            (name.lower(), getattr(optim, name))
            for name in ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam"]
        ],
        ("rprop", optim.Rprop),
    ],
)
def test_optimizer(trial, settings, make):
    assert_same(trial(BASE | {"optimizer": settings}), by_hand(start(), make))


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_the_quick_adam_step_is_torchs_to_the_bit(trial, kind):
    torch.manual_seed(SEED)
    expected = by_hand(
        project.Moody(),
        lambda parameters: kind(parameters, 0.05, weight_decay=0.1, fused=True),
        make_scheduler=lambda optimizer: schedule.OneCycleLR(optimizer, 0.05, 15),
        interval="batch",
    )
    optimizer = {"type": kind.__name__.lower(), "lr": 0.05, "weight_decay": 0.1}
    settings = BASE | {"optimizer": optimizer, "scheduler": "one_cycle", "checkpoint_seconds": 0}
    done = trial(settings, model=own("Moody")).run_with_kills([3])
    torch.testing.assert_close(done.weights, expected.state_dict(), atol=0, rtol=0)


def renamed_arguments(*tensors, learning_rate):
    raise AssertionError("never called")


def other_meaning(*tensors, lr, **more):
    torch._fused_adam_(*tensors, lr=2 * lr, **more)


@pytest.mark.parametrize("kernel", [None, renamed_arguments, other_meaning])
def test_a_private_kernel_that_is_missing_or_differs_is_not_used(trial, monkeypatch, kernel):
    assert quick_adam.quick_step(optim.Adam(start().parameters(), fused=True))
    monkeypatch.setitem(quick_adam._KERNELS, optim.Adam, "_another_version_")
    if kernel:
        monkeypatch.setattr(torch, "_another_version_", kernel, raising=False)
    assert_same(trial(BASE), by_hand(start(), optim.Adam))


def test_a_parameter_that_is_a_slice(trial):
    torch.manual_seed(SEED)
    assert_same(trial(BASE, model=own("sliced")), by_hand(project.sliced(), optim.Adam))


def test_momentum_for_a_layer_that_thaws(trial):
    settings = BASE | {"optimizer": SGD | {"momentum": 0.9}, "callbacks": [own("Thaw")]}
    model = start()

    def epochs():
        for epoch in range(1, EPOCHS + 1):
            model[0].requires_grad_(epoch > 1)
            yield epoch

    assert_same(trial(settings), by_hand(model, lambda p: optim.SGD(p, 0.1, 0.9), epochs=epochs()))


def test_momentum_when_the_scaler_skips_the_first_steps(trial):
    loss = own("scaled_loss", by=100)  # its first gradients overflow fp16
    settings = BASE | {"precision": "fp16", "loss": loss}
    optimizer = {"type": "sgd", "lr": 1e-3, "momentum": 0.9}
    torch.use_deterministic_algorithms(True)  # fills uninitialised memory with NaN
    try:
        done = trial(settings | {"optimizer": optimizer}).run()
    finally:
        torch.use_deterministic_algorithms(False)
    plain = trial(settings | {"optimizer": optimizer | {"fused": False}}).run()
    torch.testing.assert_close(done.weights, plain.weights)


def test_a_summed_loss_is_summed_over_accumulated_batches(trial):
    loss = {"type": "cross_entropy", "reduction": "sum"}
    settings = BASE | {"optimizer": SGD | {"lr": 0.01}, "loss": loss, "accumulate": 2}
    summed = nn.CrossEntropyLoss(reduction="sum")
    expected = by_hand(start(), lambda p: optim.SGD(p, 0.01), size=2 * SIZE, loss=summed)
    assert_same(trial(settings), expected)


def test_muon_on_a_model_of_matrices(trial):
    settings = BASE | {"optimizer": "muon"}
    assert_same(
        trial(settings, model=own("net", bias=False)), by_hand(start(bias=False), optim.Muon)
    )


STEP = {"type": "step", "step_size": 2, "gamma": 0.5}
WARM = {"type": "linear", "start_factor": 0.1, "total_iters": 4}


@pytest.mark.parametrize(
    ("settings", "asked", "interval", "make"),
    [
        (STEP, None, "epoch", lambda o: schedule.StepLR(o, 2, 0.5)),
        (STEP, "batch", "batch", lambda o: schedule.StepLR(o, 2, 0.5)),
        ("cosine", None, "epoch", lambda o: schedule.CosineAnnealingLR(o, 3)),
        ("cosine_annealing_lr", "batch", "batch", lambda o: schedule.CosineAnnealingLR(o, 15)),
        ("one_cycle", None, "batch", lambda o: schedule.OneCycleLR(o, 0.1, 15)),
        ("polynomial", None, "epoch", lambda o: schedule.PolynomialLR(o, 3)),
        (
            {"type": "cyclic", "max_lr": 0.5, "step_size_up": 4},
            None,
            "batch",
            lambda o: schedule.CyclicLR(o, 0.1, 0.5, 4),
        ),
        (
            {"type": "lambda", "lr_lambda": "tests.training.project:halving"},
            None,
            "epoch",
            lambda o: schedule.LambdaLR(o, project.halving),
        ),
        (
            {"type": "plateau", "patience": 0, "threshold": 0.9},
            None,
            "metric",
            lambda o: schedule.ReduceLROnPlateau(o, patience=0, threshold=0.9),
        ),
        (
            {"type": "sequential", "schedulers": [WARM, "cosine"], "milestones": [4]},
            "batch",
            "batch",
            lambda o: schedule.SequentialLR(
                o, [schedule.LinearLR(o, 0.1, 1, 4), schedule.CosineAnnealingLR(o, 11)], [4]
            ),
        ),
        (
            {"type": "chained", "schedulers": [WARM, STEP]},
            None,
            "epoch",
            lambda o: schedule.ChainedScheduler(
                [schedule.LinearLR(o, 0.1, 1, 4), schedule.StepLR(o, 2, 0.5)]
            ),
        ),
    ],
)
def test_scheduler(trial, settings, asked, interval, make):
    scheduled = trial(BASE | {"optimizer": SGD, "scheduler": settings, "scheduler_interval": asked})
    assert_same(scheduled, by_hand(start(), make_scheduler=make, interval=interval))
    assert len({row["lr"] for row in scheduled.reports}) > 1


def test_a_plateau_follows_the_direction_of_its_metric(trial):
    rising = {"callbacks": [own("Scripted", values=[1, 2, 2, 2])], "epochs": 4, "optimizer": SGD}
    rising["scheduler"] = {"type": "plateau", "patience": 0, "factor": 0.5}
    reports = trial(rising, objectives={"val_score": "max"}).run().reports
    assert [row["lr"] for row in reports] == [0.1, 0.1, 0.1, 0.05]


@pytest.mark.parametrize(
    ("key", "clip"),
    [("clip_norm", nn.utils.clip_grad_norm_), ("clip_value", nn.utils.clip_grad_value_)],
)
def test_clipping(trial, key, clip):
    expected = by_hand(start(), before_step=lambda parameters: clip(parameters, 0.05))
    assert_same(trial(BASE | {"optimizer": SGD, key: 0.05}), expected)
    assert not torch.allclose(expected[0].weight, by_hand(start())[0].weight, atol=1e-3)


def test_accumulation_equals_larger_batches_even_with_a_short_last_one(trial):
    settings = {"optimizer": SGD, "accumulate": 3, "clip_norm": 0.5, "scheduler": "one_cycle"}
    expected = by_hand(
        start(),
        size=3 * SIZE,
        before_step=lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5),
        make_scheduler=lambda optimizer: schedule.OneCycleLR(optimizer, 0.1, 2 * EPOCHS),
        interval="batch",
    )
    assert_same(trial(BASE | settings), expected)


@pytest.mark.parametrize(
    ("task", "outputs", "settings", "loss"),
    [
        (
            "classes",
            3,
            {"type": "cross_entropy", "weight": [1, 2, 3], "label_smoothing": 0.1},
            nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]), label_smoothing=0.1),
        ),
        ("classes", 3, "multi_margin", nn.MultiMarginLoss()),
        ("classes", 3, own("scaled_loss", by=3), lambda o, y: project.scaled_loss(o, y, 3)),
        ("classes", 3, "torch.nn.functional:cross_entropy", nn.CrossEntropyLoss()),
        ("binary", 1, None, lambda o, y: nn.BCEWithLogitsLoss()(o[:, 0], y.float())),
        ("regression", 1, None, lambda o, y: nn.MSELoss()(o[:, 0], y)),
        ("regression", 1, "smooth_l1", lambda o, y: nn.SmoothL1Loss()(o[:, 0], y)),
    ],
)
def test_loss(trial, task, outputs, settings, loss):
    model, data = own("net", outputs=outputs), own("blobs", task=task)
    expected = by_hand(start(outputs=outputs), data=project.blobs(task), loss=loss)
    assert_same(
        trial(BASE | {"optimizer": SGD, "loss": settings}, model=model, data=data), expected
    )


def test_a_loss_of_three_arguments(trial):
    def loss(outputs, targets):
        return nn.GaussianNLLLoss()(outputs[0], targets, outputs[1])

    torch.manual_seed(SEED)
    expected = by_hand(project.MeanAndVariance(), data=project.blobs("regression"), loss=loss)
    settings = BASE | {"optimizer": SGD, "loss": "gaussian_nll"}
    data = own("blobs", task="regression")
    assert_same(trial(settings, model=own("MeanAndVariance"), data=data), expected)


@pytest.mark.parametrize(
    "attack",
    [
        {"eps": 0.3, "steps": 3},
        {"eps": 0.3, "steps": 2, "step_size": 0.05, "random_start": False},
        {"eps": 2.0, "steps": 2, "share": 0.5, "range": [-4, 5]},
    ],
)
def test_adversarial_training(trial, attack):
    model, numbers, eps = start(noisy=True), itertools.count(), attack["eps"]
    low, high = attack.get("range", (-torch.inf, torch.inf))

    def pgd(x, y):
        if next(numbers) % 2 == 0 and "share" in attack:
            return x
        model.eval()
        delta = torch.zeros_like(x)
        if attack.get("random_start", True):
            delta.uniform_(-eps, eps)
        for _ in range(attack["steps"]):
            point = (x + delta).clamp(low, high).requires_grad_()
            nn.functional.cross_entropy(model(point), y).backward()
            step = attack.get("step_size", 2 * eps / attack["steps"])
            delta = (point.detach() + step * point.grad.sign() - x).clamp(-eps, eps)
        model.train()
        return (x + delta).clamp(low, high)

    settings = BASE | {"optimizer": SGD, "adversarial": attack}
    assert_same(trial(settings, model=own("net", noisy=True)), by_hand(model, prepare=pgd))


def test_stages_with_one_shared_setting(trial):
    model, data = start(), project.blobs(stages=2)
    for rows, epochs in zip(data["train"], ([1, 2, 3], [4, 5, 6]), strict=True):
        by_hand(model, optim.Adam, data={"train": rows}, epochs=epochs)
    staged = trial(BASE, data=own("blobs", stages=2))
    assert_same(staged, model)
    assert [(row["epoch"], row["last"]) for row in staged.reports] == [
        (epoch, epoch == 6) for epoch in range(1, 7)
    ]


@pytest.mark.parametrize("sets", [0, 2])
def test_stages_with_a_setting_each(trial, sets):
    model, train = start(), project.blobs(stages=sets)["train"]
    first, second = train if sets else (train, train)
    by_hand(model, lambda p: optim.SGD(p, 0.1, 0.5), data={"train": first}, epochs=[1])
    by_hand(model, optim.Adam, data={"train": second}, epochs=[2, 3, 4], size=8)
    stages = [{"epochs": 1, "optimizer": {"momentum": 0.5}}, {"optimizer": "adam", "batch_size": 8}]
    settings = BASE | {"optimizer": SGD, "stages": stages}
    assert_same(trial(settings, data=own("blobs", stages=sets)), model)
