"""`predict`, `compare`, and what `check` says of a table, on two real runs."""

import contextlib
import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dasktrain
from dasktrain.cli.commands.results import compare
from dasktrain.cli.predict import write_predictions
from dasktrain.errors import InputError
from dasktrain.training.inference import predicting
from tests.harness import Project
from tests.training.samples import HEADER, animals, reviews, stripes, write_table

TABLE = {"type": "csv", "path": "t.csv", "target": "kind"}
FIT = {"type": "train", "from": None, "model": "mlp"}
NAME = "<b>fit"


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("predict"))) as project:
        folder = project.folder
        write_table(folder / "t.csv", [HEADER, *animals()])
        write_table(folder / "pictures/list.csv", stripes(folder / "pictures"))
        write_table(folder / "days.csv", [["day", "shop", "y"], *([f"2024-03-{n + 1:02}", "ab"[n % 2], n / 2] for n in range(30))])  # fmt: skip
        write_table(folder / "reviews.csv", reviews(40))
        project.write("own.py", "def f(trial): ...")
        last = FIT | {"name": NAME, "data": TABLE, "folds": 2}
        project.pipeline(
            FIT | {"name": "images", "data": {"type": "images", "path": "pictures/list.csv"}},
            FIT
            | {"name": "text", "model": "lstm", "data": {"type": "text", "path": "reviews.csv"}},
            FIT | {"name": "mass", "data": TABLE | {"target": "Body mass"}},
            FIT
            | {
                "name": "days",
                "data": {"type": "csv", "path": "days.csv", "target": "y", "dates": ["day"]},
            },
            last,
            {"name": "own", "type": "train", "from": None, "function": "own:f"},
            name="zoo",
            defaults={"trainer": {"epochs": 2}},
        )
        project.run()
        write_table(folder / "t.csv", [HEADER, *animals(seed=3)])
        project.pipeline(last | {"trainer": {"epochs": 5}}, name="zoo")
        project.cli("run", project.file, "--out", project.out.with_name("other"))
        yield project


def predict(done, rows, output, step=None, number=None, **more):
    keys = {"kept": [], "probabilities": False, "overrides": [], **more}
    write_predictions(done.out, Path(rows), output, step=step, number=number, **keys)
    return lines_of(output)


def lines_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_command_gives_the_values_of_record_predict_and_keeps_columns_as_written(
    done, tmp_path
):
    ids = ["007", "=1+1", "-5", " a ", "NA", "1e3", "x,\ny", "@b", "e\u0301", ""]
    rows = [[each, *row[:3]] for each, row in zip(ids, animals(), strict=False)]
    new = write_table(tmp_path / "new.csv", [["My ID", *HEADER[:3]], *rows])
    said = done.cli(
        "predict", done.out, new, "-o", tmp_path / "out.csv", "--keep", "my_id", "--probabilities"
    )
    assert f"10 predictions by {NAME} #0" in said
    header, *lines = lines_of(tmp_path / "out.csv")
    assert header == ["My ID", "prediction", "probability_okapi", "probability_éland"]
    assert [line[0] for line in lines] == [f"'{x}" if x[:1] in ("=", "@") else x for x in ids]
    best = done.open()[NAME].best
    assert [line[1] for line in lines] == best.predict(new)
    chances = [list(each.values()) for each in best.predict(new, probabilities=True)]
    assert [list(map(float, line[2:])) for line in lines] == chances


def test_a_file_of_many_pieces_gives_the_same_numbers(done, tmp_path, monkeypatch):
    monkeypatch.setattr(predicting, "_CHUNK_ROWS", 1)
    new = write_table(tmp_path / "new.csv", [HEADER, *animals(2500, seed=1)])
    lines = predict(done, new, tmp_path / "out.csv", "mass")
    assert [float(line[0]) for line in lines[1:]] == done.open()["mass"].best.predict(new)


def test_input_that_is_written_otherwise(done, tmp_path):
    clean = write_table(tmp_path / "clean.csv", [HEADER, *animals()])
    expected = predict(done, clean, tmp_path / "out.csv", "mass")
    saved = write_table(tmp_path / "a.csv", [HEADER, *animals()], delimiter=";", encoding="utf-16")
    assert predict(done, saved, tmp_path / "out.csv", "mass") == expected
    pd.read_csv(clean).to_parquet(tmp_path / "a.parquet")
    assert predict(done, tmp_path / "a.parquet", tmp_path / "out.csv", "mass") == expected
    bare = write_table(tmp_path / "bare.csv", animals(), delimiter=":")
    keys = [f"data.header={json.dumps(HEADER)}", "data.sep=:"]
    assert predict(done, bare, tmp_path / "out.csv", "mass", overrides=keys) == expected


def test_the_advice_on_dates_and_decimals_can_be_followed(done, tmp_path):
    out, header = tmp_path / "out.csv", ["day", "shop"]
    expected = predict(done, write_table(tmp_path / "a.csv", [header, ["2024-03-24", "a"]]), out, "days")  # fmt: skip
    other = write_table(tmp_path / "b.csv", [header, ["24/03/2024", "a"]])
    with pytest.raises(InputError, match="--set") as refusal:
        predict(done, other, out, "days")
    advised = shlex.split(str(refusal.value).partition("--set")[2])
    for keys in (advised, ["data.dates.day=%d/%m/%Y"]):
        assert predict(done, other, out, "days", overrides=keys) == expected

    expected = predict(done, write_table(tmp_path / "c.csv", [HEADER[:3], ["1234", "1", "nord"]]), out)  # fmt: skip
    other = write_table(tmp_path / "d.csv", [HEADER[:3], ["1,234", "1", "nord"]], delimiter=";")
    with pytest.raises(InputError, match=r"--set data\.decimal="):
        predict(done, other, out)
    assert predict(done, other, out, overrides=["data.decimal=."]) == expected


def test_unknown_cells_are_counted_over_all_pieces(done, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(predicting, "_CHUNK_ROWS", 1)
    rows = [["day", "shop"], *[["2024-03-24", "z"]] * 1500]
    with pytest.raises(InputError, match='knows no value of the column "shop"'):
        predict(done, write_table(tmp_path / "a.csv", rows), tmp_path / "out.csv", "days")
    assert not (tmp_path / "out.csv").exists()
    new = write_table(tmp_path / "a.csv", [*rows, ["2024-03-24", "a"]])
    predict(done, new, tmp_path / "out.csv", "days")
    assert '"shop": 1,500 of 1,501 cells hold a value' in capsys.readouterr().out


def test_images_and_texts_in_folders_and_tables(done, tmp_path):
    run, out = done.open(), tmp_path / "out.csv"
    manifest = write_table(tmp_path / "new/list.csv", stripes(tmp_path / "new", count=6, seed=1))
    for given in (tmp_path / "new", manifest):
        header, *lines = predict(done, given, out, "images")
        assert (header, len(lines)) == (["file", "prediction"], 12)
        files = [tmp_path / "new" / line[0] for line in lines]
        assert [line[1] for line in lines] == list(map(str, run["images"].best.predict(files)))

    header, *rows = reviews(5)
    texts = [row[header.index("text")] for row in rows]
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / "texts" / f"{number}.txt").write_text(text)
    table = write_table(tmp_path / "texts.csv", [["text"], *([text] for text in texts)])
    expected = [each.popitem()[1] for each in run["text"].best.predict(texts, probabilities=True)]
    for given in (tmp_path / "texts", table):
        lines = predict(done, given, out, "text", probabilities=True)
        assert [float(line[-1]) for line in lines[1:]] == expected


@pytest.mark.parametrize(
    ("rows", "keys", "said"),
    [
        ([HEADER[:2], [1, 2]], {}, 'has no column "côte"'),
        ([HEADER, *animals(2100), ["heavy", 1, "", ""]], {}, ':2102: "heavy" in column'),
        ([HEADER, *animals()], {"kept": ["sise"]}, 'did you mean "size"'),
        ([[*HEADER[:3], "prediction"], *animals()], {"kept": ["prediction"]}, "of its own"),
        ([HEADER, *animals()], {"step": "mass", "probabilities": True}, "predicts no classes"),
        ([HEADER, *animals()], {"step": "own"}, "only the trainer's models can predict"),
        ([HEADER, *animals()], {"step": "images"}, 'has no column "file"'),
        ([HEADER, *animals()], {"step": "mas"}, 'did you mean "mass"'),
        ([HEADER, *animals()], {"number": 7}, "has no trial 7"),
        ([HEADER, *animals()], {"overrides": ["data.target=x"]}, "only how the input is written"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause_and_leaves_the_output_alone(
    done, tmp_path, monkeypatch, rows, keys, said
):
    monkeypatch.setattr(predicting, "_CHUNK_ROWS", 1)
    new, out = write_table(tmp_path / "new.csv", rows), tmp_path / "out.csv"
    out.write_text("earlier")
    with pytest.raises(InputError, match=said):
        predict(done, new, out, **keys)
    assert (sorted(tmp_path.iterdir()), out.read_text()) == ([Path(new), out], "earlier")


def test_the_input_and_the_runs_data_are_never_overwritten(done, tmp_path):
    with pytest.raises(InputError, match="is a data file"):
        predict(done, done.folder / "reviews.csv", done.folder / "t.csv")
    new = write_table(tmp_path / "new.csv", [HEADER, *animals()])
    assert "is the input" in done.cli("predict", done.out, new, "-o", new, status=2)


def test_check_prints_each_columns_role(done):
    said = done.cli("check", done.file)
    assert "columns of t.csv\n  target: kind\n  numeric columns: body_mass, size\n" in said


def test_compare_shows_scores_and_what_differs(done, tmp_path):
    other, page = done.out.with_name("other"), tmp_path / "both.html"
    said = done.cli("compare", done.out, other, "--html", page)
    rows = [re.split(r"\s{2,}", line.strip()) for line in said.splitlines()]
    scores = [dasktrain.open_run(run)[NAME].best.performance for run in (done.out, other)]
    cells = [f"{each['val_loss']:.5g} ± {each['val_loss_std']:.2g}" for each in scores]
    cells[scores[1]["val_loss"] < scores[0]["val_loss"]] += " *"
    assert rows[0] == ["run", "other"]
    assert ["val_loss", *cells] in rows
    assert [f"steps.{NAME}.trainer.epochs", "-", "5"] in rows
    assert [row for row in rows if row[0].startswith("steps.mass")] == [
        ["steps.mass", "train", "-"]
    ]
    assert ["data or split", "differs", "differs"] in rows
    assert re.search(r"and \d+ more", said)
    assert "own.py" not in said
    text = page.read_text()
    assert NAME not in text and "&lt;b&gt;fit" in text


def test_a_copy_of_a_run_differs_in_nothing_but_its_folder(done, tmp_path, capsys):
    copy = shutil.copytree(done.out, tmp_path / "copy")
    compare([done.out, copy], None)
    said = capsys.readouterr().out
    assert (len(re.findall(r"that differ +none", said)), "data or split" in said) == (2, False)
    with pytest.raises(InputError, match="two or more runs, each once"):
        compare([copy, copy], None)
    runs = [dasktrain.open_run(each) for each in (done.out, copy)]
    assert (runs[1][NAME].best.run_name, runs[1][NAME].best.run_folder) == ("zoo", copy)
    for frames in ([run.dataframe() for run in runs], [run.history() for run in runs]):
        named = pd.concat(frames)[["run_name", "run_folder"]].drop_duplicates().values.tolist()
        assert named == [["zoo", str(done.out)], ["zoo", str(copy)]]


def test_a_cleaned_run_predicts_the_same(done, tmp_path):
    run, rows = shutil.copytree(done.out, tmp_path / "run"), done.folder / "t.csv"
    done.cli("predict", run, rows, "--step", NAME, "-o", tmp_path / "before.csv")
    assert "best.zip" in done.cli("clean", run, "--yes")
    done.cli("predict", run, rows, "--step", NAME, "-o", tmp_path / "after.csv")
    assert (tmp_path / "after.csv").read_text() == (tmp_path / "before.csv").read_text()
