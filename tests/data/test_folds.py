"""Which rows each fold gets, and what its model can have learned from."""

import json
import random
from collections import Counter

import pytest
import torch

from dasktrain.data.holdout import Fold, Rows, divide
from dasktrain.errors import InputError, Paused, TrialError
from dasktrain.spec.schema.data import CsvData
from tests.training.local_trial import LocalTrial
from tests.training.samples import write_table


@pytest.mark.parametrize("seed", range(40))
def test_each_row_is_validated_once_and_no_group_is_split(seed):
    dice = random.Random(seed)
    k, size = dice.randint(2, 6), dice.randint(120, 300)
    labels = [dice.choice("aabbbc") for _ in range(size)] if seed % 2 else None
    groups = [int(30 * dice.random() ** 2) for _ in range(size)] if seed % 4 > 1 else None
    settings = CsvData(path="t.csv", target="y", test_split=0.2)
    folds = [
        divide(Rows(size, labels, groups), settings, Fold(number, k), seed, stratify_val=False)
        for number in range(k)
    ]
    test = folds[0]["test"]
    assert 0.1 < len(test) / size < 0.3
    assert sorted(test + [row for fold in folds for row in fold["val"]]) == list(range(size))
    for fold in folds:
        assert fold["test"] == test
        assert sorted(test + fold["val"] + fold["train"]) == list(range(size))
        assert 0.5 < k * len(fold["val"]) / (size - len(test)) < 1.6
        if groups:
            sides = [{groups[row] for row in rows} for rows in fold.values()]
            assert sum(map(len, sides)) == len(set(groups))
    if labels and not groups:
        counts = [Counter(labels[row] for row in fold["val"]) for fold in folds]
        assert all(max(c[x] for c in counts) - min(c[x] for c in counts) <= 1 for x in "abc")
    other = divide(Rows(size, labels, groups), settings, Fold(0, k), seed + 1, stratify_val=False)
    assert other != folds[0]


def test_every_fold_gets_a_group_however_uneven_they_are():
    groups = ["large"] * 97 + ["a", "b", "c"]
    assert sorted(len(Fold(n, 4).divide(100, 0, None, groups)[1]) for n in range(4)) == [
        1,
        1,
        1,
        97,
    ]
    with pytest.raises(InputError, match="there are 5, but only 4 groups"):
        Fold(0, 5).divide(100, 0, None, groups)


def test_nothing_is_learned_from_a_folds_validation_rows_or_from_test(tmp_path):
    dice = random.Random(0)
    rows = [[dice.random(), dice.choice("pq"), dice.random()] for _ in range(60)]
    data = {"type": "csv", "path": str(tmp_path / "t.csv"), "target": "y", "test_split": 0.25}
    desc = {"model": "mlp", "data": data, "trainer": {"epochs": 2, "weights": "last"}}
    desc |= {"fold": 1, "folds": {"k": 3}}
    settings = CsvData(path="t.csv", target="y", test_split=0.25)
    splits = divide(Rows(60, None, None), settings, Fold(1, 3), 11, stratify_val=False)

    def trained(name, spoiled):
        table = [[900.5, "new", -77.5] if n in spoiled else row for n, row in enumerate(rows)]
        write_table(tmp_path / "t.csv", [["a", "b", "y"], *table])
        trial = LocalTrial(tmp_path / name, desc).run()
        learned = json.loads((trial.folder / "model.json").read_text())
        return (trial.root / "model.pt").read_bytes(), learned, trial.performance["val_loss"]

    plain = trained("plain", [])
    assert trained("test", splits["test"]) == plain
    spoiled = trained("val", splits["val"] + splits["test"])
    assert spoiled[:2] == plain[:2]
    assert spoiled[2] > 1000 * plain[2]
    assert trained("train", splits["train"][:2])[:2] != plain[:2]


class Visits(torch.utils.data.Dataset):
    patients = [number // 4 for number in range(24)]

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return torch.tensor([float(row)]), float(self.patients[row])


def visits():
    return {"train": Visits(), "val": Visits()}


def patients_seen(predictions, targets):
    return len(set(targets.tolist())) + len(targets) / 100


def test_the_users_own_data_is_folded_by_its_groups(tmp_path, capsys):
    desc = {
        "model": "mlp",
        "data": f"{__name__}:visits",
        "trainer": {"epochs": 1, "metrics": [f"{__name__}:patients_seen"]},
        "fold": 0,
        "folds": {"k": 3, "group": "patients"},
    }
    scores = LocalTrial(tmp_path / "a", desc).run().performance
    assert (scores["train_patients_seen"], scores["val_patients_seen"]) == (4.16, 2.08)
    assert "the data's own val split is not used" in capsys.readouterr().out
    with pytest.raises(TrialError, match=r'folds\.group: the data has no "ward"'):
        LocalTrial(tmp_path / "b", desc | {"folds": {"k": 3, "group": "ward"}}).run()


def test_a_later_step_does_not_validate_across_the_groups_of_its_parents_folds(tmp_path):
    desc = {"model": "mlp", "data": "tests.training.project:blobs", "trainer": {"epochs": 1}}
    folded = desc | {"fold": 0, "folds": {"k": 2}}
    with pytest.raises(TrialError, match='would split the groups of "site"'):
        LocalTrial(tmp_path / "a", folded, parent_group="site").run()
    assert LocalTrial(tmp_path / "b", desc, parent_group="site").run().performance  # its own val


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"validate_every": 2},
        {"validate_steps": 3},
        pytest.param({"processes": 2}, marks=pytest.mark.system),
    ],
    ids=str,
)
def test_a_paused_trainer_goes_on_to_the_same_weights(tmp_path, more):
    desc = {
        "model": {"type": "tests.training.project:net", "noisy": True},
        "data": "tests.training.project:blobs",
    }
    desc["trainer"] = {"epochs": 5, **more}
    calm, trial = LocalTrial(tmp_path / "calm", desc).run(), LocalTrial(tmp_path / "paused", desc)
    for trial.pause_at in (1, 3):
        with pytest.raises(Paused):
            trial.run()
        assert (
            trial.committed
            == trial.reports[-1]["epoch"]
            == trial.pause_at + ("validate_every" in more)
        )
        trial.cache = {}
    trial.pause_at = None
    assert trial.run().reports == calm.reports
    assert (trial.root / "model.pt").read_bytes() == (calm.root / "model.pt").read_bytes()
