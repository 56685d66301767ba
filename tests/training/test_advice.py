"""Settings and data that would give a misleading score are refused, or named."""

import json
import random

import pandas
import pytest

from dasktrain.errors import SettingError, TrialError
from dasktrain.training.checks import check_desc
from tests.training.test_scores import own


def table(tmp_path, rows, **keys):
    pandas.DataFrame(rows).to_csv(tmp_path / "t.csv", index=False)
    return {"type": "csv", "path": str(tmp_path / "t.csv"), "target": "y", **keys}


def frauds(tmp_path, **keys):
    draw = random.Random(0)
    rows = [{"a": draw.random(), "y": "legit" if n % 25 else "fraud"} for n in range(200)]
    return table(tmp_path, rows, **keys)


def warnings_of(data, data_seed=11, **trainer):
    desc = {"model": "mlp", "data": data, "trainer": trainer, "data_seed": data_seed}
    return "\n".join(check_desc(desc, evaluate=False, objectives={}) or ())


def counts(done, split="val"):
    classes = json.loads((done.folder / "stats.json").read_text())["classes"][split]
    return {name: each["rows"] for name, each in classes.items()}


def test_f1_says_which_class_it_scores_and_takes_another(trial, tmp_path, capsys):
    data, settings = frauds(tmp_path), {"epochs": 3, "optimizer": {"lr": 0.01}}
    assert 'f1 is the F1 of the class "legit"' in warnings_of(data, metrics=["f1"])
    assert trial(settings | {"metrics": ["f1"]}, model="mlp", data=data).run().performance["val_f1"] > 0.9  # fmt: skip
    assert 'f1 is the F1 of the class "legit"' in capsys.readouterr().out
    named = [{"type": "f1", "positive": "fraud"}]
    assert trial(settings | {"metrics": named}, model="mlp", data=data).run().performance["val_f1"] == 0  # fmt: skip
    assert "F1" not in capsys.readouterr().out + warnings_of(data, metrics=named)
    with pytest.raises(SettingError, match='no class "frod"; did you mean "fraud"'):
        warnings_of(data, metrics=[{"type": "f1", "positive": "frod"}])


def test_check_and_run_print_the_warnings(project):
    data = frauds(project.folder)
    project.pipeline({"name": "fit", "type": "train", "model": "mlp", "data": data, "trainer": {"metrics": ["f1"], "f1_class": "second", "epochs": 1}})  # fmt: skip
    for said in (project.cli("check", project.file), project.run()):
        assert 'fit: f1 is the F1 of the class "legit"' in said


def test_a_split_that_lacks_a_class_is_named_and_stratify_prevents_it(trial, tmp_path, capsys):
    data, lacks = frauds(tmp_path, test_split=0.2), 'val has no row of the class "fraud"'
    unlucky = [seed for seed in range(100) if lacks in warnings_of(data, seed)]
    assert 10 < len(unlucky) < 50
    trial({"epochs": 1}, model="mlp", data=data, data_seed=unlucky[0]).run()
    assert lacks in capsys.readouterr().out
    assert not any(warnings_of(data | {"stratify": True}, seed) for seed in range(100))
    done = trial({"epochs": 1}, model="mlp", data=data | {"stratify": True}).run()
    assert counts(done) == counts(scored := done.evaluate()) == {"fraud": 1, "legit": 31}
    assert counts(scored, "test") == {"fraud": 2, "legit": 38}
    with pytest.raises(TrialError, match=r"data\.stratify is False, but the weights"):
        done.evaluate(data=data)


def test_the_trainer_stratifies_the_val_of_any_data(trial, capsys):
    trial({"epochs": 1}, data=own("rare")).run()
    assert 'val has no row of the class "2"' in capsys.readouterr().out
    done = trial({"epochs": 1, "stratify": True}, data=own("rare")).run()
    assert counts(done) == {"0": 20, "1": 20, "2": 1}
    assert done.evaluate(trainer={}).performance["val_loss"] == done.performance["val_loss"]


@pytest.mark.parametrize(
    "keys",
    [
        {"trainer": {"optimizer": {"type": "sgd", "momentum": 0.9, "nesterov": "no"}}},
        {"trainer": {"optimizer": {"amsgrad": "off"}}},
        {"trainer": {"optimizer": {"foreach": "never"}}},
        {"trainer": {"scheduler": {"type": "one_cycle", "three_phase": "False"}}},
        {"trainer": {"loss": {"type": "kl_div", "log_target": "no"}}},
        {"model": own("switched", bias="No")},
    ],
)
def test_text_for_true_or_false_is_refused(trial, keys):
    with pytest.raises(SettingError, match="must be true or false, not the text"):
        trial(**keys).run()


def test_a_users_switch_may_take_a_word_of_its_own(trial):
    assert trial({"epochs": 1}, model=own("switched", mode="auto")).run().performance


def test_predict_warns_where_pandas_has_changed_a_category(trial, tmp_path, recwarn):
    rows = [{"kind": ("None", "12")[n % 2], "y": n % 2} for n in range(40)]
    data = table(tmp_path, rows, categorical=["kind"])
    record = trial({"epochs": 1}, model="mlp", data=data).run().record()
    as_text = pandas.read_csv(data["path"], dtype=str, keep_default_na=False)
    assert record.predict(as_text, probabilities=True) == record.predict(data["path"], probabilities=True)  # fmt: skip
    assert not [each for each in recwarn if "pandas" in str(each.message)]
    with pytest.warns(UserWarning, match="keep_default_na=False") as caught:
        record.predict(pandas.read_csv(data["path"]))
    assert caught[0].filename == __file__


def test_a_sparse_matrix_is_named(trial):
    with pytest.raises(TrialError, match=r"sparse; call its \.toarray\(\)"):
        trial(data=own("sparse")).run()


def test_sgd_on_prices_names_the_key_that_makes_it_train(trial, tmp_path):
    data = table(tmp_path, [{"area": n, "y": 100_000 + 1000 * n} for n in range(200)])
    settings = {"optimizer": {"type": "sgd", "lr": 0.01}}
    assert "set trainer.scale_targets to true" in warnings_of(data, **settings)
    with pytest.raises(TrialError, match=r"targets are large.*set trainer\.scale_targets to true"):
        trial(settings, model="mlp", data=data).run()
    scores = trial(settings | {"scale_targets": True}, model="mlp", data=data).run().performance
    assert scores["val_rmse"] < 10_000
    assert scores["val_loss"] == pytest.approx(scores["val_rmse"] ** 2, rel=1e-4)


def test_scale_targets_is_refused_for_a_model_that_could_not_reach_them(trial, tmp_path):
    data = table(tmp_path, [{"area": n, "y": 1000.5 * n} for n in range(30)])
    with pytest.raises(SettingError, match="needs a model that takes target_mean"):
        trial({"scale_targets": True}, model=own("switched"), data=data).run()


def test_a_positive_class_that_the_model_cannot_predict_is_refused(trial):
    with pytest.raises(TrialError, match="there is no class 3; the model predicts 0 to 2"):
        trial({"metrics": [{"type": "f1", "positive": 3}]}).run()
