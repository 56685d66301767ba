"""Folds and ensembles of the trainer's models, within real runs."""

import json
import random
import statistics

import pytest
import torch

from dasktrain.core.state.events import TrialPaused
from dasktrain.data.holdout import Fold
from dasktrain.training.inference.ensemble import Scope, greedy
from tests.harness import result_of
from tests.training.samples import write_table

LINE = """
    import torch

    def rows(classes=0):
        x = torch.randn(90, 3, generator=torch.Generator().manual_seed(0))
        y = x[:, :1] * x[:, 1:2] + x[:, 2:]
        y = (torch.arange(90) % classes) if classes else y
        return {"train": (x[:60], y[:60]), "test": (x[60:], y[60:])}

    def net(outputs=1):
        return torch.nn.Linear(3, outputs)
"""
STEPS = {"epochs": 4, "batch_size": 64, "weights": "last", "optimizer": {"type": "sgd", "lr": 0.1}}


def table(project, name="t.csv", size=90, classes="abc", seed=0):
    dice = random.Random(seed)
    rows = [
        [
            f"p{row // 3}",
            dice.gauss(row % len(classes), 0.8),
            dice.gauss(0, 1),
            classes[row % len(classes)],
        ]
        for row in range(size)
    ]
    write_table(project.folder / name, [["who", "u", "v", "y"], *rows])
    return [row[-1] for row in rows]


def test_the_mean_over_folds_matches_a_loop(project):
    project.write("line.py", LINE)
    fit = {"name": "fit", "type": "train", "folds": 3, "seed": 5, "data_seed": 9, "export": "out"}
    project.pipeline(
        fit | {"model": "line:net", "data": "line:rows", "trainer": STEPS},
        {"name": "test", "type": "evaluate"},
        {"name": "more", "type": "train", "from": "fit", "init": "parent", "folds": 3},
    )
    project.run()
    line = {}
    exec(project.folder.joinpath("line.py").read_text(), line)
    (x, y), (test_x, test_y) = line["rows"]().values()
    losses, later, outputs = [], [], []
    for number in range(3):
        train, val = Fold(number, 3).divide(60, 9, None, None)
        torch.manual_seed(5)
        model = line["net"]()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for found in (losses, later):
            for _ in range(4):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x[train]), y[train]).backward()
                optimizer.step()
            found.append(torch.nn.functional.mse_loss(model(x[val]), y[val]).item())
            outputs += [model(test_x).detach()] * (found is losses)

    run, mean = project.open(), sum(outputs) / 3
    for step in ("fit", "test"):
        (record,) = run[step].records
        assert record.performance["val_loss"] == pytest.approx(statistics.mean(losses), rel=1e-5)
        assert record.performance["val_loss_std"] == pytest.approx(
            statistics.stdev(losses), rel=1e-4
        )
        assert record.predict(test_x) == pytest.approx(mean[:, 0].tolist(), abs=1e-5)
        assert len(record.load_model()) == 3
    expected = torch.nn.functional.mse_loss(mean, test_y).item()
    assert run["test"].best.performance["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert run["more"].best.performance["val_loss"] == pytest.approx(
        statistics.mean(later), rel=1e-5
    )
    assert len(list(project.folder.glob("out/fit_0/fold_*/model.pt"))) == 3


@pytest.mark.parametrize(
    ("keys", "goal"),
    [({"folds": {"k": 3, "group": "who"}}, {"val_loss": "min"}), ({}, {"val_accuracy": "max"})],
    ids=["grouped folds", "one validation split"],
)
def test_an_ensemble_of_two_steps_is_no_worse_than_its_best_and_predicts_what_it_scores(
    project, keys, goal
):
    table(project)
    truth = table(project, "new.csv", 150, seed=1)
    data = {"type": "csv", "path": "t.csv", "target": "y", "splits": {"test": "new.csv"}}
    space = {
        "trainer.optimizer.lr": {"loguniform": [3e-3, 1e-1]},
        "trainer.batch_size": {"choice": [8, 20]},
    }
    project.pipeline(
        {
            "name": "a",
            "type": "search",
            "space": space,
            "trials": 3,
            "keep": 2,
            "repeats": 2,
            **keys,
        },
        {"name": "b", "type": "train", "from": None, "model": {"depth": 0}, **keys},
        {"name": "blend", "type": "ensemble", "from": ["a", "b"]},
        {"name": "test", "type": "evaluate", "trainer": {"metrics": ["accuracy", "f1"]}},
        defaults={"data": data, "model": "mlp", "trainer": {"epochs": 3}, "objectives": goal},
    )
    project.run()
    run, ((metric, direction),) = project.open(), goal.items()
    (blend,), sign = run["blend"].records, 1 if direction == "min" else -1
    members = [
        part
        for each in (*run["a"].kept, *run["b"].kept)
        for part in ([each] if keys else each.parts or [each])
    ]
    assert sign * blend.performance[metric] <= min(sign * m.performance[metric] for m in members)
    assert not any(name.startswith("test") for name in blend.performance)
    shares = json.loads((blend.folder / "stats.json").read_text())["members"]
    assert sum(shares.values()) == pytest.approx(1)

    scores, new = run["test"].best.performance, project.folder / "new.csv"
    assert scores[metric] == blend.performance[metric]
    assert statistics.mean(map(str.__eq__, blend.predict(new), truth)) == pytest.approx(
        scores["test_accuracy"]
    )
    chances = [
        row[name] for row, name in zip(blend.predict(new, probabilities=True), truth, strict=True)
    ]
    assert -torch.tensor(chances).log().mean().item() == pytest.approx(
        scores["test_loss"], rel=1e-5
    )
    assert "test_f1" in scores

    if keys:
        assert (
            "who"
            not in (run["a"].best.parts[0].folder / "model.json")
            .read_text()
            .partition('"inputs"')[2]
            .partition('"data"')[0]
        )
        project.cli("run", project.file, "--out", project.base / "again", "--cpus", 1)
        assert result_of(project.base / "again") == result_of(project.out)
        project.run("--smoke")


def test_a_search_with_folds_and_pauses_is_the_same_to_the_bit_after_kills_on_other_slots(project):
    table(project)
    space = {"trainer.optimizer.lr": {"loguniform": [3e-3, 1e-1]}}
    search = {"space": space, "sampler": "auto", "pruner": "auto", "reproducible": 2, "keep": 2}
    project.pipeline(
        {"name": "s", "type": "search", "folds": 2, "epoch_budget": 60, **search},
        {"name": "blend", "type": "ensemble"},
        defaults={
            "data": {"type": "csv", "path": "t.csv", "target": "y"},
            "model": {"type": "mlp", "width": 8, "dropout": 0.3},
            "trainer": {"epochs": 6, "batch_size": 8},
        },
    )
    for pauses in (4, 17):
        run = project.start_run(cpus=2)
        run.until(lambda: len(project.events("s", TrialPaused)) >= pauses)  # noqa: B023
        run.kill()
    project.run()
    project.cli("run", project.file, "--out", project.base / "calm", "--cpus", 1)
    assert result_of(project.out) == result_of(project.base / "calm")
    assert 48 < project.reports()["_steps_"][0]["num_epochs"] <= 60


def test_greedy_picks_weigh_a_candidate_by_taking_it_again():
    scope = Scope("val", None)
    outputs = [{scope: [torch.tensor([value])]} for value in (9.0, -3.0, 1.0)]
    picks = greedy(outputs, lambda mean: (abs(mean[scope][0].item()) + 1, 0))
    assert sorted(picks) == [1, 2, 2, 2]


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"folds": 40}, {"folds": 40}, "has only 30 row(s)"),
        (
            {"folds": {"group": "whom"}},
            {"folds": {"group": "whom"}},
            'has no column "whom"; did you mean "who"',
        ),
        ({}, {"data": {"path": "two.csv"}}, 'classes differ in "a" and "b"'),
        ({"folds": 3}, {"folds": {"k": 3, "stratify": False}}, "folds or held-out rows differ"),
        ({}, {"data": {"test_split": 0.2}}, "folds or held-out rows differ"),
    ],
    ids=["folds", "group", "classes", "stratified", "test rows"],
)
def test_data_that_does_not_fit_is_refused_before_anything_runs(project, first, second, said):
    table(project)
    table(project, "two.csv", classes="ab")
    project.pipeline(
        {"name": "a", "type": "train", **first},
        {"name": "b", "type": "train", "from": None, **second},
        {"name": "blend", "type": "ensemble", "from": ["a", "b"]},
        defaults={"data": {"type": "csv", "path": "t.csv", "target": "y"}, "model": "mlp"},
    )
    assert said in project.run(status=2)
    assert not project.out.exists()


def test_the_users_own_data_with_other_classes_fails_the_ensemble_with_the_cause(project):
    project.write("line.py", LINE)
    steps = [
        {
            "name": f"of{n}",
            "type": "train",
            "from": None,
            "model": {"type": "line:net", "outputs": n},
            "data": {"type": "line:rows", "classes": n},
        }
        for n in (3, 4)
    ]
    blend = {"name": "blend", "type": "ensemble", "from": ["of3", "of4"]}
    project.pipeline(*steps, blend, defaults={"trainer": {"epochs": 1}})
    assert "their val rows or their classes differ" in project.run(status=1)
