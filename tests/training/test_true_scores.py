"""With default settings, no score is flattered by its rows, its columns or its classes."""

import itertools
import json
import random

import numpy as np
import pandas as pd
import pytest
import yaml

from dasktrain.errors import InputError, SettingError, TrialError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.training import entry
from dasktrain.training.checks import check_desc
from tests.training.local_trial import LocalTrial
from tests.training.test_advice import counts, table
from tests.training.test_scores import own

LEARN = {"epochs": 10, "optimizer": {"lr": 0.02}}


@pytest.fixture
def planned(tmp_path):
    """Makes trials with the desc that a new run would give them."""
    numbers = itertools.count()

    def make(data, trainer=None, *, model="mlp", folds=None, **more):
        step = {"name": "fit", "type": "train", "model": model, "data": data, "folds": folds}
        step["trainer"] = {"epochs": 1, **(trainer or {})}
        (file := tmp_path / "pipeline.yaml").write_text(yaml.safe_dump({"steps": [step]}))
        desc = prepare(load(str(file), []), None).plans["fit"].examples[0].desc
        return LocalTrial(tmp_path / f"planned{next(numbers)}", desc, **more)

    return make


def flips(count):
    dice = random.Random(0)
    return [{"a": dice.random(), "b": dice.random(), "y": dice.choice("ab")} for _ in range(count)]


def inputs_of(done):
    learned = json.loads((done.folder / "model.json").read_text())["preprocessing"]
    return [column["name"] for column in learned["inputs"]["columns"]]


@pytest.mark.parametrize("rows", [flips(410), flips(390), flips(400)[::-1]], ids=["more", "fewer", "reordered"])  # fmt: skip
def test_rows_that_were_trained_on_are_not_scored_after_the_table_has_changed(
    planned, tmp_path, rows
):
    data = table(tmp_path, flips(400), test_split=0.3)
    done = planned(data).run()
    assert done.evaluate().performance["val_loss"] == done.performance["val_loss"]
    pd.DataFrame(rows).to_csv(copy := tmp_path / "copy.csv", index=False)
    with pytest.raises(TrialError, match="trained on"):
        done.evaluate(data=done.desc["data"] | {"path": str(copy)})
    table(tmp_path, rows)
    with pytest.raises(TrialError, match="trained on"):
        done.evaluate()
    with pytest.raises(TrialError, match="trained on"):
        planned(data, parent=done.record()).run()


def test_other_rows_and_a_mended_cell_are_scored(planned, tmp_path):
    done = planned(table(tmp_path, rows := flips(400), test_split=0.3)).run()
    pd.DataFrame(flips(800)[400:]).to_csv(other := tmp_path / "other.csv", index=False)
    assert done.evaluate(data=done.desc["data"] | {"path": str(other)}).performance
    table(tmp_path, [rows[0] | {"a": 0.5}, *rows[1:]])
    assert done.evaluate().performance


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_recur_by_chance_are_scored(planned, tmp_path, seed):
    dice = random.Random(seed)
    values = dice.choice([4, 20, 60])
    rows = [{"a": dice.randrange(values), "b": dice.randrange(values), "y": dice.choice("ab")} for _ in range(800)]  # fmt: skip
    done = planned(table(tmp_path, rows[:400], test_split=0.3)).run()
    pd.DataFrame(rows[400:]).to_csv(other := tmp_path / "other.csv", index=False)
    assert done.evaluate().performance
    assert done.evaluate(data=done.desc["data"] | {"path": str(other)}).performance


@pytest.mark.parametrize("keys", [{}, {"own_test": True}, {"lazy": True}], ids=str)
def test_trained_rows_of_your_own_data_are_not_scored(planned, tmp_path, keys):
    (file := tmp_path / "count").write_text("400")
    done = planned(own("coin_flips", file=str(file), **keys)).run()
    assert done.evaluate().performance["val_loss"] == done.performance["val_loss"]
    file.write_text("410")
    with pytest.raises(TrialError, match="trained on"):
        done.evaluate()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("id", lambda n: n + 1),
        ("PassengerId", lambda n: 1000 * n * n),
        ("patient_id", lambda n: n // 4),
        ("specimen", lambda n: 5000 + 3 * n + n % 2),
        ("entry", lambda n: float(400 - n)),
    ],
)
def test_an_id_is_left_out_and_named(planned, tmp_path, capsys, name, value):
    rows = [row | {name: value(n), "y": "sick" if n < 200 else "well"} for n, row in enumerate(flips(400))]  # fmt: skip
    done = planned(data := table(tmp_path, rows), LEARN).run()
    assert done.performance["val_accuracy"] < 0.7
    assert f"left out as ids: {name.lower()}" in capsys.readouterr().out
    assert name.lower() in " ".join(check_desc(done.desc, evaluate=False, objectives={}))
    assert name.lower() in inputs_of(planned(data | {"drop_ids": False}).run())


def test_whole_numbers_that_measure_something_stay(planned, tmp_path):
    prices = sorted(random.Random(0).sample(range(10**6), 400))
    rows = [{"price": prices[n], "paid": n * 7919 % 1009, "year": 1600 + n, "store_id": n % 3, "y": n % 2} for n in range(400)]  # fmt: skip
    assert inputs_of(planned(table(tmp_path, rows)).run()) == ["price", "paid", "year", "store_id"]


@pytest.mark.parametrize(("rare", "common"), [("fraud", "legit"), ("sick", "fine"), (0, 1)])
def test_f1_is_that_of_the_rarer_class(planned, tmp_path, rare, common):
    rows = [row | {"y": common if n % 20 else rare} for n, row in enumerate(flips(400))]
    done = planned(table(tmp_path, rows, test_split=0.2), LEARN | {"metrics": ["f1"]}).run()
    assert done.performance["val_f1"] == 0
    assert done.evaluate().performance["test_f1"] == 0


def test_f1_and_val_of_your_own_data_go_by_the_rare_class(planned):
    for seed in range(5):
        done = planned(own("rare_zeros"), LEARN | {"metrics": ["f1"]}, data_seed=seed).run()
        assert counts(done) == {"0": 2, "1": 38}
        assert done.performance["val_f1"] < 0.7
    done = planned(own("rare_zeros"), {"val_split": 0.1}).run()
    assert counts(done) == {"0": 1, "1": 19}
    assert done.evaluate().performance["val_loss"] == done.performance["val_loss"]


@pytest.mark.parametrize("seed", range(6))
def test_val_and_test_have_every_class(planned, tmp_path, seed):
    rows = [row | {"y": "legit" if n % 80 else "fraud"} for n, row in enumerate(flips(400))]
    scored = planned(table(tmp_path, rows, test_split=0.2), data_seed=seed).run()
    scored = LocalTrial(tmp_path / "child", scored.desc, parent=scored.record(), data_seed=seed)
    scored.run(entry.evaluate)
    assert counts(scored)["fraud"] == counts(scored, "test")["fraud"] == 1


def test_numbers_and_tiny_classes_are_held_out_at_random(planned, tmp_path, capsys):
    planned(table(tmp_path, [row | {"y": row["a"]} for row in flips(100)])).run()
    planned(table(tmp_path, [row | {"y": f"c{n // 2}"} for n, row in enumerate(flips(100))])).run()
    assert capsys.readouterr().out.count("rows: train 80, val 20") == 2


def test_a_score_by_class_is_refused_where_val_can_hold_only_one(planned, tmp_path):
    rows = [row | {"y": "legit" if n else "fraud"} for n, row in enumerate(flips(100))]
    with pytest.raises(SettingError, match='val would hold only the class "legit"'):
        planned(table(tmp_path, rows), {"metrics": ["balanced_accuracy"]}).run()


def test_too_few_groups_of_a_class_are_named(planned, tmp_path):
    rows = [row | {"person": n // 10, "y": "ill" if n < 30 else "well"} for n, row in enumerate(flips(100))]  # fmt: skip
    data = table(tmp_path, rows, stratify=True)
    with pytest.raises(SettingError, match=r'"ill" has only 3 group.*use fewer folds'):
        planned(data, folds={"k": 5, "group": "person", "stratify": True}).run()
    assert "ill" in counts(planned(data, folds={"k": 3, "group": "person"}).run())


@pytest.mark.parametrize(
    ("loss", "shape"), [("cross_entropy", [200, 7]), ("torch.nn.functional:nll_loss", [200])]
)
def test_an_ignored_target_is_no_class(trial, loss, shape):
    settings = {"epochs": 1, "loss": {"type": loss, "ignore_index": 255}}
    done = trial(settings, model=own("tagger"), data=own("segments", shape=shape)).run()
    assert done.weights["weight"].shape == (10, 3)


def vectors(count):
    values = np.random.default_rng(0).normal(size=(count, 5)).astype("float32")
    labels = ["up" if each[3] > 0 else "down" for each in values]
    return pd.DataFrame({"vector": list(values), "other": values[:, 0], "y": labels})


def test_a_parquet_column_of_lists_is_numbers(planned, tmp_path):
    (frame := vectors(300)).to_parquet(path := tmp_path / "t.parquet")
    data = {"type": "csv", "path": str(path), "target": "y"}
    done = planned(data, LEARN).run()
    assert done.performance["val_accuracy"] > 0.9
    record = done.record()
    assert record.predict(frame) == record.predict(path)
    frame.at[7, "vector"] = np.zeros(4, "float32")
    frame.to_parquet(path)
    with pytest.raises(InputError, match=r':8: .*"vector" has 4 numbers, not 5'):
        planned(data).run()
    assert inputs_of(planned(data | {"ignore": ["vector"]}).run()) == ["other"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_folder_of_parts_is_one_table(planned, tmp_path, suffix):
    frame = pd.DataFrame(flips(120))
    whole = planned(table(tmp_path, frame)).run()
    (folder := tmp_path / "parts").mkdir()
    (folder / "_metadata").write_text("")
    for number in range(13):  # the last is empty
        write = getattr(frame[10 * number : 10 * number + 10], f"to_{suffix}")
        write(folder / f"part.{number}.{suffix}", index=False)
    data = {"type": "csv", "path": str(folder), "target": "y"}
    assert planned(data).run().performance == whole.performance
    assert whole.record().predict(folder) == whole.record().predict(frame)
    getattr(frame.assign(a="x")[:2], f"to_{suffix}")(folder / f"part.4.{suffix}", index=False)
    with pytest.raises((InputError, TrialError), match=rf'part\.4\.{suffix}:\d: "x" in column'):
        planned(data).run()
    (folder / f"part.4.{suffix}").rename(folder / f"test.{suffix}")
    with pytest.raises((InputError, TrialError), match="not parts of one table"):
        planned(data).run()


def test_a_column_that_names_the_folders_of_the_parts_is_read(planned, tmp_path):
    pd.DataFrame(flips(60)).to_parquet(tmp_path / "parts", partition_cols=["y"])
    done = planned({"type": "csv", "path": str(tmp_path / "parts"), "target": "y"}).run()
    assert (inputs_of(done), list(counts(done))) == (["a", "b"], ["a", "b"])


@pytest.fixture
def shop(planned, tmp_path):
    rows = [
        {"day": f"{n % 28 + 1:02}.03.2024", "member": n % 2 == 0, "new": n % 4 // 3, "store": f"0{n % 3}", "y": "abc"[n % 3]}
        for n in range(60)
    ]  # fmt: skip
    data = table(tmp_path, rows, categorical=["store"], dates={"day": "%d.%m.%Y"})
    return planned(data, LEARN).run().record()


ROW = {"day": "24.03.2024", "member": "True", "new": "1", "store": "02"}


@pytest.mark.parametrize(
    "resaved",
    [{"member": 1}, {"member": "1.0"}, {"member": "yes"}, {"new": "TRUE"}, {"store": 2}, {"store": "2.0"}, {"day": "2024-03-24"}],
    ids=str,
)  # fmt: skip
def test_a_value_that_was_saved_again_gives_the_same_prediction(shop, resaved):
    expected = shop.predict([ROW], probabilities=True)
    assert shop.predict([ROW | resaved], probabilities=True) == expected


def test_unknown_cells_are_counted_and_a_column_of_them_is_refused(shop):
    with pytest.warns(UserWarning, match=r'"store": 2 of 3 cells .*"77"') as caught:
        shop.predict([ROW, ROW | {"store": "77"}, ROW | {"store": "78"}])
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match='"new": 1 of 2 cells are empty'):
        shop.predict([ROW, ROW | {"new": None}])
    with pytest.raises(InputError, match=r'knows no value of the column "store".*"north"'):
        shop.predict([ROW | {"store": "north"}, ROW | {"store": "south"}])
