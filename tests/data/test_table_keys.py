"""Tables that need a key to be read, other kinds of file, dates, and the roles of columns."""

import bz2
import gzip
import lzma
import random
from datetime import datetime, timedelta

import pandas as pd
import pytest

from dasktrain.data.roles import roles_in
from dasktrain.data.tables.numbers import NumberParser
from dasktrain.data.tables.reading import read_chunks
from dasktrain.errors import InputError
from dasktrain.spec.schema.data import CsvData
from dasktrain.training.checks import check_desc
from tests.data.test_tables import CLEAN, ROWS, learned_by, on_table  # noqa: F401
from tests.training.samples import HEADER, write_table

# ruff: noqa: F811

LINES = [f"{'ab'[n % 2]}\tline {n}" for n in range(40)]


def read(tmp_path, text, size=None, kept=(), **keys):
    (path := tmp_path / "t.csv").write_text(text)
    settings = CsvData(**{"path": "t.csv", "target": "y", **keys})
    return list(read_chunks(path, "t.csv", [settings.target], settings, size, kept))


def tsv(changes):
    return "y\ttext\n" + "".join(f"{changes.get(n, line)}\n" for n, line in enumerate(LINES))


@pytest.mark.parametrize(
    ("text", "advice", "keys", "columns"),
    [
        ("1,a\n2,b\n", "set data.header to a list of names", {"header": ["x", "y"]}, {"x": ["1", "2"], "y": ["a", "b"]}),
        ("1;2\n1,5;b\n", "or to false", {"header": False, "target": 2}, {"1": ["1", "1,5"], "2": ["2", "b"]}),
        ("y,x,,\na,one,,\nb,two, more,\n", "set data.drop_unnamed to true", {"drop_unnamed": True}, {"y": ["a", "b"], "x": ["one", "two"]}),
        ("y,,x\na,u,1\n", "set data.drop_unnamed to true", {"drop_unnamed": True}, {"y": ["a"], "x": ["1"]}),
        ('y,x\na,"one\nb,two"\n', "and else to true", {"quoting": True}, {"y": ["a"], "x": ["one\nb,two"]}),
        ('x\ty\n"1\ta\n', "set data.quoting to false", {"quoting": False}, {"x": ['"1'], "y": ["a"]}),
    ],
)  # fmt: skip
def test_the_key_that_a_refusal_suggests_gets_past_it(tmp_path, text, advice, keys, columns):
    with pytest.raises(InputError, match=advice):
        read(tmp_path, text)
    assert read(tmp_path, text, **keys)[0].columns == columns


@pytest.mark.parametrize("changes", [{4: 'a\t"never'}, {4: 'a\t"never', 24: 'a\tat 12"'}], ids=str)
def test_plain_quotes_never_merge_rows(tmp_path, changes):
    with pytest.raises(InputError, match=r"t\.csv:6: .*set data\.quoting to false"):
        read(tmp_path, tsv(changes))
    (table,) = read(tmp_path, tsv(changes), quoting=False)
    assert (len(table), table.columns["text"][4]) == (40, '"never')
    assert len(read(tmp_path, tsv({4: 'a\t"two\nlines"'}))[0]) == 40


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("X,Y\n1,a\n", {"header": ["x", "y"]}),
        ('"two\nlines",\nx,y\n1,a\n', {}),
        ("\ufeff\ufeffx,y\n1,a\n", {}),
    ],
)
def test_what_stands_above_the_rows_is_no_row(tmp_path, text, keys):
    assert read(tmp_path, text, **keys)[0].columns == {"x": ["1"], "y": ["a"]}


def test_a_tsv_of_one_column_keeps_its_commas_and_its_rows(tmp_path):
    def texts(text, **keys):
        (path := tmp_path / "t.tsv").write_text(text)
        return next(
            read_chunks(path, "t.tsv", ["y"], CsvData(path="t", target="y", **keys))
        ).column("y")

    assert texts("y\ngood, one\nbad\n") == ["good, one", "bad"]
    with pytest.raises(InputError, match=r"set data\.quoting to false"):
        texts('y\n"never\nbad\nat 12"\n')


def test_a_shifted_row_is_refused_whatever_the_keys(tmp_path):
    with pytest.raises(InputError, match=r"has 3 cell.*quotes around cells with a .,.$"):
        read(tmp_path, "x,y\n1,234,a\n", drop_unnamed=True)
    (path := tmp_path / "t.csv").write_text("10,20,\n")
    with pytest.raises(InputError, match="the target may be there or not"):
        next(
            read_chunks(
                path, "t", ["a", "b"], CsvData(path="t", target="y", header=["y", "a", "b"])
            )
        )


def test_a_later_piece_cannot_change_what_a_comma_has_meant(tmp_path):
    first, second = read(tmp_path, "x;z;y\n1,234;0,5;a\n1,234.5;0,5;a\n", 1)
    assert NumberParser(first, None).read("x", "") == [1.234]
    with pytest.raises(InputError, match='with the decimal mark ","'):
        NumberParser(second, None).read("x", "")


def test_a_list_of_names_must_fit_the_rows(tmp_path):
    with pytest.raises(InputError, match=r"has 3 cell.*data\.header has 2 names"):
        read(tmp_path, "1,2,a\n", header=["x", "y"])


def test_missing_says_what_counts_as_empty(on_table):
    text = "beer,zone,kind\n" + "1,NA,EU\n-999.0,NA,NA\n3,x,AS\n" * 5
    with pytest.raises(InputError, match=r'"NA" counts as empty; .* set data\.missing to \[\]'):
        on_table(text).run()
    dropping = on_table(text, drop_unlabelled=True).desc
    assert '"NA" counts as empty' in " ".join(check_desc(dropping, evaluate=False, objectives={}))
    learned = learned_by(on_table(text, missing=[-999], stratify=True).run())
    beer, zone = learned["inputs"]["columns"]
    assert learned["target"]["classes"] == ["AS", "EU", "NA"]
    assert (beer["mean"], beer["has_gaps"], zone["categories"]) == (2, True, ["na", "x"])


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "csv.xz", "parquet"])
def test_other_kinds_of_file_give_the_result_of_a_clean_table(on_table, tmp_path, suffix):
    clean, path = on_table().run(), tmp_path / f"t.{suffix}"
    if suffix == "parquet":
        frame = pd.read_csv(tmp_path / "table.csv", dtype={HEADER[1]: "float32"})
        frame.to_parquet(path, index=True)
    else:
        packer = {"gz": gzip, "bz2": bz2, "xz": lzma}[suffix.partition(".")[2]]
        path.write_bytes(packer.compress((tmp_path / "table.csv").read_bytes()))
    other = on_table(path=str(path)).run()
    assert (other.performance, learned_by(other)) == (clean.performance, learned_by(clean))
    assert other.record().predict(path) == clean.record().predict(tmp_path / "table.csv")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"t.{suffix} cannot be read"):
        other.record().predict(path)


def test_numbered_columns_keep_their_numbers_in_rows_without_the_target(on_table, tmp_path):
    rows = [[row[3], *row[:3]] for row in ROWS]
    done = on_table(rows, {"epochs": 9}, header=False, target=1, ignore=[4]).run()
    whole = done.record().predict(tmp_path / "table.csv", probabilities=True)
    new = write_table(tmp_path / "new.csv", [row[1:] for row in rows])
    assert done.record().predict(new, probabilities=True) == whole


@pytest.mark.parametrize(("dates", "form"), [(["when"], "%Y-%m-%d %H:%M"), ({"when": "%d/%m/%y %H.%M"}, "%d/%m/%y %H.%M")])  # fmt: skip
def test_dates_become_numbers_from_which_the_time_of_day_is_learned(on_table, dates, form):
    dice = random.Random(0)
    moments = [datetime(2024, 1, 1) + timedelta(days=60 * dice.random()) for _ in range(300)]
    rows = [
        ["when", "kind"],
        *([f"{m:{form}}", "day" if 6 <= m.hour < 18 else "night"] for m in moments),
    ]
    done = on_table(rows, {"epochs": 15, "optimizer": {"lr": 0.02}}, dates=dates).run()
    assert done.performance["val_accuracy"] > 0.9
    assert learned_by(done)["inputs"]["columns"][0]["cycles"] == ["day", "week"]
    new = [{"when": f"{datetime(2024, 2, 3, hour):{form}}"} for hour in (0, 12)]
    with pytest.warns(UserWarning, match="1 of 3 cells are empty"):
        assert done.record().predict([*new, {"when": None}])[:2] == ["night", "day"]
    with pytest.raises(InputError, match=r':3: the date "soon" in column "when"'):
        on_table([*rows[:2], ["soon", "day"], *rows[2:]], dates=dates).run()


def test_roles_are_listed_and_ids_and_times_are_warned_of(tmp_path):
    rows = [
        [1000 + n, f"2024-01-{n % 9 + 1:02} 10:00", n * 37 % 101, *row]
        for n, row in enumerate(ROWS)
    ]
    path = write_table(tmp_path / "t.csv", [["Trip", "pickup", "price", *CLEAN[0]], *rows])
    roles = roles_in(CsvData(path=str(path), target="kind", ignore=["size"], drop_ids=True))
    assert roles.lines == [
        "target: kind",
        "ignored: size",
        "numeric columns: price, body_mass",
        "categorical columns: pickup, côte",
        "left out as ids: trip",
    ]
    about_id, about_time = roles.warnings
    assert '"trip"' in about_id and "data.drop_ids" in about_id
    assert '"pickup"' in about_time and "data.dates" in about_time
    assert "is an input" in roles_in(CsvData(path=str(path), target="kind")).warnings[0]
    mended = roles_in(CsvData(path=str(path), target="kind", ignore=["trip"], dates=["pickup"]))
    assert (mended.warnings, mended.lines[3]) == ([], "dates: pickup")


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_pieces_are_the_whole_table(tmp_path, size):
    text = "x;y\n0,5;a\n\n1,234; b \n" + '2;"c\nd"\nx;y\n3;e\n'
    chunks = read(tmp_path, text, size, kept=["Y"])
    assert [x for each in chunks for x in NumberParser(each, None).read("x", "")] == [
        0.5,
        1.234,
        2,
        3,
    ]
    assert [y for each in chunks for y in each.written["y"]] == ["a", " b ", "c\nd", "e"]
    assert [line for each in chunks for line in each.lines] == [2, 4, 5, 8]
