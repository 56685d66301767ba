"""Tables as people save them give the same result as a clean one, or a message with the cause."""

import contextlib
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

from dasktrain.data.tables.files import read_lines
from dasktrain.data.tables.numbers import NumberParser
from dasktrain.data.tables.reading import read_chunks
from dasktrain.errors import InputError, SettingError, TrialError
from dasktrain.spec.schema.data import CsvData
from dasktrain.training import entry
from tests.training.project import own
from tests.training.samples import HEADER, animals, write_table

ROWS = animals()
QUICK = {"epochs": 1}
LEARN = {"epochs": 15, "optimizer": {"lr": 0.01}}


@pytest.fixture
def on_table(trial, tmp_path):
    def make(rows=(HEADER, *ROWS), trainer=QUICK, dialect=None, parent=None, **data):
        path = tmp_path / "table.csv"
        if isinstance(rows, (str, bytes)):
            path.write_bytes(rows.encode() if isinstance(rows, str) else rows)
        else:
            write_table(path, rows, **dialect or {})
        data = {"type": "csv", "path": str(path), "target": "kind", **data}
        return trial(trainer, model={"type": "mlp", "width": 16}, data=data, parent=parent)

    return make


def learned_by(trial):
    return json.loads((trial.folder / "model.json").read_text())["preprocessing"]


def predictions(trial, rows, **options):
    return trial.record().predict(rows, **options)


def numbers_as(spell):
    return [HEADER, *([*(cell and spell(cell) for cell in row[:2]), *row[2:]] for row in ROWS)]


def grouped(cell):
    return re.sub(r"(\d)(\d{3})", r"\1,\2", cell)


COMMAS = numbers_as(lambda cell: cell.replace(".", ","))
CLEAN = [HEADER, *ROWS]
SAVED_AS = {
    "semicolons": (CLEAN, {"delimiter": ";"}),
    "tabs": (CLEAN, {"delimiter": "\t"}),
    "decimal commas": (COMMAS, {"delimiter": ";"}),
    "quoted decimal commas": (COMMAS, {}),
    "thousands": (numbers_as(grouped), {}),
    "thousands with points": (
        numbers_as(lambda cell: grouped(cell).translate(str.maketrans(",.", ".,"))),
        {"delimiter": ";"},
    ),
    "typeset minus": (numbers_as(lambda cell: cell.replace("-", "\u2212")), {}),
    "bom": (CLEAN, {"encoding": "utf-8-sig"}),
    "utf-16": (CLEAN, {"encoding": "utf-16", "delimiter": "\t"}),
    "utf-32": (CLEAN, {"encoding": "utf-32"}),
    "windows-1252": (CLEAN, {"encoding": "cp1252"}),
    "crlf": (CLEAN, {"lineterminator": "\r\n"}),
    "title": ([["Survey; spring, north"], [], *CLEAN], {}),
    "title that is a column's name": ([["Kind", "", "", ""], *CLEAN], {}),
    "excel's hint": ("sep=|\n" + "".join("|".join(row) + "\n" for row in CLEAN), {}),
    "empty rows": ([[], HEADER, [""] * 4, *ROWS[:9], [], *ROWS[9:], [" "]], {}),
    "other spelling of names": ([[" BODY_MASS", "size ", "CÔTE", " Kind "], *ROWS], {}),
    "padded cells": ([[f" {cell} " for cell in row] for row in CLEAN], {}),
    "empty last column": ([[*row, ""] for row in CLEAN], {}),
    "a separator after each row": ([HEADER, *([*row, ""] for row in ROWS)], {}),
    "row numbers": ([["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))], {}),
    "repeated header": ([*CLEAN[:20], HEADER, *CLEAN[20:]], {}),
    "gaps as NA": ([[cell or "NA" for cell in row] for row in CLEAN], {}),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_same_result_as_a_clean_table(on_table, form):
    clean = on_table().run()
    rows, dialect = SAVED_AS[form]
    saved = on_table(rows, dialect=dialect).run()
    assert saved.performance == clean.performance
    assert learned_by(saved) == learned_by(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,kind\n", "but no rows"),
        (b"PK\x03\x04", "is a workbook"),
        ("a,kinds\n1,x\n", 'no column "kind"; did you mean "kinds"'),
        ("a kind\n1 x\n", "set data.sep"),
        ("a,A,kind\n1,2,x\n", ':1: two columns are named "a"'),
        ("a,,kind\n1,u,x\n", ":1: column 2 has no name"),
        ("a,kind\n1,x\n2,5,y\n", ":3: the row has 3 cell.*has 2"),
        ("a,kind,note\n1,0,\n2,1,0,\n3,1,\n", ":3: the row has 4 cell.*has 3"),
        ("a,kind\n" + "".join(f"{n} kg,{n % 2}\n" for n in range(30)), ':2: "0 kg" in column "a"'),
        ("a,kind\nu,1\nu,2\nAverage,1.5\n", ':4: "Average" looks like a summary row'),
        ("a,b,kind\n1,2,x\n3,y\n", ":3: the row has 2 cell.*has 3"),
        ('a,kind\n1,x\n2,"y\n3,x\n', ":3: a quote"),
        ("a,kind\n1,x\n2,y\n3o,x\n", ':4: "3o" in column "a" is not a number'),
        ("a,kind\n1,x\n2,y\ninf,x\n", ':4: "inf" in column "a" is not a number'),
        ("a,kind\n1%,x\n2%,y\n", ':2: "1%" in column "a" is not a number'),
        ("a;kind\n1.5;x\n2,5;y\n", ':3: "2,5" .* with the decimal mark "."'),
        ("a;kind\n1,234;x\n2,345;y\n", ':2: "1,234" .* set data.decimal'),
        ("a;kind\n1.234;x\n2.345;y\n", ':2: "1.234" .* set data.decimal'),
        ("a,kind\n1,x\n2,\n3,y\n", ':3: the target "kind" is empty in 1 of 3'),
        ("a,kind\n1,cat\n2,Cat\n3,cat\n", ":3: 'Cat' and 'cat' are both classes"),
        ("a,kind\n1,cat\n2,dog\n3,cat\n4,cat.\n", ":5: 'cat' and 'cat.' are both classes"),
        ("a,kind\n1,x\n2,x\n", 'every row has the class "x"'),
        ("a,kind\nu,1\nu,2\nTotal,3\n", ':4: "Total" looks like a summary row'),
        ("kind\nx\ny\n", "no column to learn from"),
        (b"a,kind\n1,\x81\n2,\x8d\x8f\n", ":2: this is not utf-8 text; set data.encoding"),
        ("a,kind\n1,x\n".encode("utf-16-le"), "set data.encoding: utf-16-le"),
    ],
)
def test_a_doubtful_table_is_refused_before_any_trial(on_table, text, message):
    with pytest.raises(SettingError, match=f"data.path: .*table.csv.*{message}"):
        on_table(text).run()


@pytest.mark.parametrize(
    ("text", "settings", "mean", "classes"),
    [
        ("a;kind\n" + "1,500;x\n1,500;y\n" * 3, {"decimal": ","}, 1.5, ["x", "y"]),
        ("a;kind\n" + "1,500;x\n1,500;y\n" * 3, {"decimal": "."}, 1500, ["x", "y"]),
        ("a;b;kind\n" + "1,500;0,5;x\n1,500;2;y\n" * 3, {}, 1.5, ["x", "y"]),
        ("a,kind\n" + "1.500,1.0\n1.500,0\n" * 3, {}, 1.5, [0, 1]),
        (",a,kind\n" + "0,2,rude\n1,2,kind\n" * 3, {}, 2, ["kind", "rude"]),
        ("a kind\n" + "2 x\n2 y\n" * 3, {"sep": " "}, 2, ["x", "y"]),
        (("a,kind\n" + "2,ł\n2,ż\n" * 3).encode("cp1250"), {"encoding": "cp1250"}, 2, ["ł", "ż"]),
        ("a,kind\n" + "2,x\n2,y\n9,\n" * 3, {"drop_unlabelled": True}, 2, ["x", "y"]),
    ],
)
def test_a_doubt_is_settled(on_table, text, settings, mean, classes):
    learned = learned_by(on_table(text, **settings).run())
    assert learned["inputs"]["columns"][0]["mean"] == mean
    assert learned["target"]["classes"] == classes


@pytest.mark.parametrize("text", ["", "5°C", "╷", "à côté – déjà", "a,kind\n" + "★★★☆☆,x\n" * 50])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_read_as_it_was_written_however_short_or_untidy(tmp_path, text, encoding):
    (tmp_path / "file").write_text(text, encoding=encoding)
    assert "".join(read_lines(tmp_path / "file", "file", None, [])) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_is_read_in_the_encoding_of_its_start(tmp_path, encoding, shift):
    (tmp_path / "file").write_text(
        text := "x" * shift + ("é" * 999 + "\n") * 1100, encoding=encoding
    )
    assert "".join(read_lines(tmp_path / "file", "file", None, [])) == text


def test_a_file_that_is_not_unicode_is_noted_and_a_wrong_encoding_is_refused_with_its_line(
    tmp_path,
):
    (path := tmp_path / "t.csv").write_bytes("a,kind\n1,é\n".encode() + b"2,\xe9\n")
    notes = next(read_chunks(path, "t.csv", ["kind"], CsvData(path="t", target="kind"))).notes
    assert notes == ("t.csv is not UTF-8, and is read as cp1252",)
    with pytest.raises(InputError, match=r"t\.csv:3: this is not utf-8 text"):
        next(
            read_chunks(path, "t.csv", ["kind"], CsvData(path="t", target="kind", encoding="utf-8"))
        )


def test_preprocessing_is_learned_from_the_training_rows_alone(on_table):
    done = on_table(test_split=0.25).run()
    train = done.cache["data"].train[0].rows.tolist()
    assert len(train) == 36
    mass = learned_by(done)["inputs"]["columns"][0]
    assert mass["mean"] == pytest.approx(np.mean([float(ROWS[row][0]) for row in train]))
    changed = [row if n in train else ["9e9", "", "new", row[3]] for n, row in enumerate(ROWS)]
    assert learned_by(on_table([HEADER, *changed], test_split=0.25).run()) == learned_by(done)


def test_columns_are_ignored_or_made_categorical_and_names_are_left_out(on_table, capsys):
    rows = [[*HEADER, "Pen", "Name"], *([*row, n % 3, f"no{n}"] for n, row in enumerate(ROWS))]
    columns = learned_by(on_table(rows, ignore=["size"], categorical=["pen"]).run())["inputs"]
    assert [(each["name"], "categories" in each) for each in columns["columns"]] == [
        ("body_mass", False),
        ("côte", True),
        ("pen", True),
    ]
    assert "no value repeats: name" in capsys.readouterr().out


def test_names_are_logged_under_an_ascii_locale(on_table):
    log = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with contextlib.redirect_stdout(log):
        on_table().run()
    assert rb"categorical columns: c\xf4te" in log.buffer.getvalue()


def test_predictions_on_new_rows_in_any_form(on_table, tmp_path):
    done = on_table(trainer=LEARN).run()
    new = [
        {"Côte": "never seen", "Size": None, "Body mass": 3010.125},
        {"Côte": "nord", "Size": 0.5, "Body mass": 1190},
    ]
    path = write_table(tmp_path / "new.csv", [new[0].keys(), *(row.values() for row in new)])
    for rows in (new, pd.DataFrame(new), path):
        assert predictions(done, rows) == ["éland", "okapi"]
    chances = predictions(done, new, probabilities=True)[0]
    assert chances["éland"] > 0.5
    assert sum(chances.values()) == pytest.approx(1)
    assert predictions(done, []) == []
    with pytest.raises(InputError, match='has no column "size"'):
        predictions(done, [{"Body mass": 1, "Côte": ""}])


def test_regression_is_scored_in_the_targets_own_units(on_table):
    done = on_table(trainer=LEARN, target="Body mass").run()
    assert 20 < done.performance["val_mae"] < 200
    (mass,) = predictions(done, [{"kind": "éland", "size": 0, "côte": "nord"}])
    assert mass == pytest.approx(3000, abs=300)


def test_a_transformed_target_sets_the_scale_of_the_outputs(on_table):
    trainer = LEARN | {"target_transform": own("Scale", by=0.001)}
    assert on_table(trainer=trainer, target="Body mass").run().performance["val_mae"] < 0.2


def test_a_binary_loss_gets_one_output(on_table):
    done = on_table(trainer=LEARN | {"loss": "bce_with_logits"}).run()
    assert list(done.weights.values())[-1].shape == (1,)
    assert predictions(done, [{"body mass": 1200, "size": 0, "côte": ""}]) == ["okapi"]


def test_children_use_the_parents_preprocessing_on_other_files(on_table, tmp_path):
    parent = on_table(trainer=LEARN).run()
    heavy = [HEADER[::-1], *(row[::-1] for row in animals(20, seed=1)[1::2])]
    splits = {"test": write_table(tmp_path / "heavy.csv", heavy)}
    scored = parent.evaluate(data=parent.desc["data"] | {"splits": splits})
    assert scored.performance["test_accuracy"] == 1
    assert scored.performance["val_loss"] == parent.performance["val_loss"]

    child = on_table([HEADER, *animals(30, seed=2)], parent=scored.record()).run()
    assert learned_by(child) == learned_by(parent)
    assert not torch.equal(child.weights["1.weight"], parent.weights["1.weight"])
    with pytest.raises(TrialError, match=r"data.ignore differs from the parent's"):
        on_table(parent=parent.record(), ignore=["size"]).run()


@pytest.mark.parametrize("key", ["trainer.val_split", "data.test_split"])
def test_evaluating_on_rows_that_were_trained_on_is_refused(on_table, key):
    parent = on_table().run()
    part, name = key.split(".")
    with pytest.raises(TrialError, match=f"{key} is 0.5, but the weights were trained with"):
        parent.evaluate(**{part: parent.desc[part] | {name: 0.5}})


def test_weights_that_were_copied_with_their_desc_alone(on_table, trial):
    parent = on_table(test_split=0.25).run()
    expected = parent.evaluate().performance
    copied = parent.record()
    (copied.folder / "model.json").unlink()

    def scored(**changes):
        data, goal = parent.desc["data"] | changes, {"test_loss": "min"}
        child = trial(QUICK, model=parent.desc["model"], data=data, parent=copied, objectives=goal)
        return child.run(entry.evaluate).performance

    assert scored() == expected
    with pytest.raises(TrialError, match=r"data.test_split differs.*name the step's folder"):
        scored(test_split=0.5)


def test_a_class_that_training_never_saw_is_named(on_table, tmp_path):
    test = write_table(tmp_path / "test.csv", [HEADER, ROWS[0], [1, 1, "", "okapy"]])
    with pytest.raises(SettingError, match=r'splits.test: .*:3: .*"okapy"; did you mean "okapi"'):
        on_table(splits={"test": test}).run()


def test_new_rows_are_searched_for_a_decimal_mark_once_for_all_columns(on_table, monkeypatch):
    names = [f"x{column}" for column in range(30)]
    rows = [[*(f"{1 + row / 1000:.3f}" for _ in names), "ab"[row % 2]] for row in range(20)]
    trial = on_table([[*names, "kind"], *rows]).run()
    asked, is_numeric = [], NumberParser.is_numeric
    monkeypatch.setattr(NumberParser, "is_numeric", lambda *it: asked.append(it) or is_numeric(*it))
    assert len(predictions(trial, trial.desc["data"]["path"])) == len(rows)
    assert 0 < len(asked) <= len(names) + 1
