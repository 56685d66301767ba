"""From what scripts really print to reports, with no cluster."""

import contextlib
import math
import os
import random

import pytest

from dasktrain.errors import TrialError
from dasktrain.scripts.scores.metrics_file import MetricsFile
from dasktrain.scripts.scores.output import Output
from dasktrain.scripts.scores.reports import MAX_METRICS, Reports
from dasktrain.scripts.scores.values import LineReader, Values

TRAINS = object()


@pytest.fixture
def read(tmp_path):
    def read(*pieces, objectives=("val_loss",), patterns=None, **state):
        """The reports as (epoch, metrics), and the values that came after the last."""
        reports = Reports(objectives, **state)
        output = Output(tmp_path, LineReader(objectives, patterns or {}))
        with contextlib.closing(output):
            for piece in pieces:
                if isinstance(piece, Values):
                    reports.take(piece)
                elif piece is TRAINS:
                    reports.note_training()
                data = piece.encode() if isinstance(piece, str) else piece
                for start in range(0, len(data), 50_000) if isinstance(data, bytes) else ():
                    os.write(output.main.descriptor, data[start : start + 50_000])
                    for values in output.read():
                        reports.take(values)
            for values in output.read(is_over=True):
                reports.take(values)
        reports.finish()
        read.last = [report.last for report in reports.scores]
        return [(report.epoch, report.metrics) for report in reports.scores], reports.later

    return read


LOSS = {"val_loss": 0.41}


@pytest.mark.parametrize(
    ("line", "epoch", "metrics"),
    [
        ("epoch 3 val_loss: 0.41", 3, LOSS),
        ("Epoch [3/10], val_loss=4.1e-1.", 3, LOSS),
        ("Epoch: 0 | train loss: .5 | Val loss: 0.41 | acc: 97.5%", 1, {"train_loss": 0.5, "acc": 97.5} | LOSS),
        ("\x1b[1;32mval_loss\x1b[0m: \x1b[33m0.41\x1b[0m\x1b[K", 1, LOSS),
        ("[2026-01-02 03:04:05,678][__main__][INFO] - epoch=2 val_loss=0.41", 2, LOSS),
        ("INFO:root:val_loss:0.41 on cuda:0 at train.py:12, date=2026-01-02 v=1.2.3 t=12:30", 1, LOSS),
        ('{"epoch": 7, "val_loss": 0.41, "step":10, "ok": true, "note": null}', 7, {"step": 10} | LOSS),
        ("{'val_loss': '0.41', 'lr': '5e-05', 'epoch': '2.0'}", 2, {"lr": 5e-5} | LOSS),
        ("{'val_loss': tensor(0.4100, device='cuda:0'), 'f1': np.float64(0.5)}", 1, {"f1": 0.5} | LOSS),
        ('{"epoch": 2, "a": {"val_loss": 0.41, "n": 1}, "b": {"n": 2}}', 2, {"a.n": 1, "b.n": 2} | LOSS),
        ("[rank0]: val_loss = 0.41, tokens: 1,234,567, time: 1.5s", 1, {"tokens": 1234567, "time": 1.5} | LOSS),
        ("val_loss: 0.41 best_val_loss: 0.3 old/val_loss: 1", 1, {"best_val_loss": 0.3, "old/val_loss": 1} | LOSS),
        ("val_loss: 0.41 | best val loss: 0.3 | EMA val_loss: 0.2", 1, {"best_val_loss": 0.3, "ema_val_loss": 0.2} | LOSS),
        ("val_loss: 0.41 (best: val_loss=0.3)", 1, {"best_val_loss": 0.3} | LOSS),
        ("train f1_score: 0.9, val f1_score: 0.8, eval val_loss: 0.41", 1, {"train_f1_score": 0.9, "val_f1_score": 0.8} | LOSS),
        ("sec/epoch: 8, time per epoch: 12, best epoch: 2, val_loss: 0.41, train/epoch: 5", 5, LOSS),
        ("a=1 a=2 val_loss=0.41 val_loss=0.41", 1, LOSS),
        ("val_loss: -inf\r", 1, {"val_loss": -math.inf}),
    ],
)  # fmt: skip
def test_a_line_makes_a_report(read, line, epoch, metrics):
    assert read(f"{line}\n") == ([(epoch, metrics)], {})


@pytest.mark.parametrize("word", ["nan", "NaN", "'nan'", "tensor(nan)"])
def test_a_score_that_is_not_a_number_is_reported(read, word):
    ((_, metrics),), _ = read(f"val_loss: {word}\n")
    assert math.isnan(metrics["val_loss"])


@pytest.mark.parametrize(
    "line",
    ["val_loss 0.41", "val_loss: info", "val_loss: 3x3", "New best val_loss: 0.3", "[rank1]: val_loss: 1", "[default12]:val_loss=1", "[{'val_loss': 2}, {'val_loss': 1}]"],
)  # fmt: skip
def test_a_line_makes_no_report(read, line):
    assert read(f"{line}\n")[0] == []


def test_a_report_has_the_latest_of_each_other_metric_and_the_rest_comes_later(read):
    reports, later = read("loss=3\nloss=2\nval_loss=1\nloss=1\nval_loss=0.5\ntest_acc: 0.9")
    assert reports == [(1, {"loss": 2, "val_loss": 1}), (2, {"loss": 1, "val_loss": 0.5})]
    assert later == {"test_acc": 0.9}


@pytest.mark.parametrize(
    ("stated", "epochs"),
    [
        ([5, 10, None], [5, 10, 11]),
        ([0, 1, 2], [1, 2, 3]),
        ([1, 1, 2, 2], [1, 2, 3, 4]),
        ([0.25, 0.5, 0.75, 1.0, 2.0], [1, 2, 3, 4, 5]),
        ([1, 2, 1, 2, 3], [1, 2, 3, 4, 5]),
        ([10**30], [1]),
    ],
)
def test_epochs_are_the_scripts_own_for_as_long_as_those_make_sense(read, stated, epochs):
    lines = [("" if e is None else f"epoch={e} ") + f"val_loss={n}\n" for n, e in enumerate(stated)]
    assert [epoch for epoch, _ in read(*lines)[0]] == epochs


@pytest.mark.parametrize(
    ("steps", "epochs"), [([0, 50, 100], [0, 1, 2]), ([50, 50, 50], [1, 2, 3])]
)
def test_a_score_from_before_any_training_is_no_further_epoch(read, steps, epochs):
    lines = [f"step {step}: val_loss={n}\n" for n, step in enumerate(steps)]
    assert [epoch for epoch, _ in read(*lines)[0]] == epochs


def test_progress_numbers_the_reports(read):
    lines = "global_step=20, val_loss=1\n", "global_step=55, val_loss=2\n"
    assert [epoch for epoch, _ in read(*lines, progress="global_step")[0]] == [20, 55]
    with pytest.raises(TrialError, match=r'"frames" was not given.*global_step'):
        read(*lines, progress="frames")
    with pytest.raises(TrialError, match="is 20 after 55"):
        read(*reversed(lines), progress="global_step")


def logged(step, **metrics):
    return Values(metrics, step=step, source="tensorboard")


@pytest.mark.parametrize(
    "pieces",
    [
        ["epoch 1/2 val_loss: 0.712\n  kept a new model (val_loss: 0.712)\nepoch 2/2 val_loss: 0.712\n"],
        ["improved to val_loss: 0.712\nepoch 1 val_loss: 0.712\nepoch 2 val_loss: 0.712\n"],
        ["val_loss: 0.712\nsaving with val_loss=0.71\nval_loss: 0.712\nstill at val_loss: 0.71\n"],
        [logged(9, val_loss=0.712), "val_loss: 0.71\n", TRAINS, logged(18, val_loss=0.712), "val_loss: 71.2%\n"],
        ["Mon 11:59 PM val_loss: 0.712\nTue 12:01 AM val_loss: 0.712\n"],
    ],
    ids=["after", "before", "rounded", "logged and printed", "with a clock"],
)  # fmt: skip
def test_a_repeated_score_is_one_report(read, pieces):
    assert read(*pieces)[0] == [(1, {"val_loss": 0.712}), (2, {"val_loss": 0.712})]


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        (["train loss: 0.3 accuracy: 0.99\nval loss: 0.5 accuracy: 0.6\n"], "train loss.*val loss"),
        (["train loss: 0.3 accuracy: 0.8\nval loss: 0.5 accuracy: 0.8\n"], "train loss.*val loss"),
        (["fit accuracy: 0.8\nheld out accuracy: 0.78\nfit accuracy: 0.8\n"], "fit.*held out"),
        (["Epoch 1 fit: accuracy=0.9\nEpoch 1 held out: accuracy=0.6\nEpoch 2 fit: accuracy=0.95\n"], "fit.*held out"),
        ([logged(1, accuracy=0.9), "accuracy: 0.6\n", logged(2, accuracy=0.95)], "to TensorBoard.*accuracy: 0.6"),
    ],
)  # fmt: skip
def test_a_name_with_two_meanings_is_refused_with_both_lines(read, pieces, shown):
    with pytest.raises(TrialError, match=f"(?s){shown}.*command.patterns"):
        read(*pieces, objectives=["accuracy"])


@pytest.mark.parametrize("closing", ["Best result at epoch 1 with val_loss: 0.2", "Final val_loss: 0.200"])  # fmt: skip
def test_a_closing_line_that_recalls_the_best_score_is_no_report(read, closing):
    lines = (f"Epoch {n} train_loss: 1 val_acc: 2 val_loss: {v}\n" for n, v in ((1, 0.2), (2, 0.6)))
    assert [metrics["val_loss"] for _, metrics in read(*lines, closing)[0]] == [0.2, 0.6]


def test_a_test_score_under_the_objectives_name_is_no_report(read):
    text = "Epoch 1: accuracy=0.6\nTest set: accuracy=0.7\n"
    assert read(text, objectives=["accuracy"]) == ([(1, {"accuracy": 0.6})], {"test_accuracy": 0.7})


@pytest.mark.parametrize("between", [[], [TRAINS]])
def test_a_metric_after_the_objective_belongs_to_its_own_epoch(read, between):
    epochs = [[*between, f"loss: {n}\nval_loss: {n}\nval_acc: {10 * n}\n"] for n in (1, 2, 3)]
    reports, later = read(*(piece for epoch in epochs for piece in epoch), "test_acc: 5\n")
    assert reports == [(n, {"val_loss": n, "loss": n, "val_acc": 10 * n}) for n in (1, 2, 3)]
    assert later == {"test_acc": 5}


def test_a_score_of_reloaded_weights_is_no_part_of_the_last_report():
    reports = Reports(["val_loss"])
    for step in (5, 10):
        reports.note_training()
        reports.take(logged(step, val_loss=step))
    reports.has_loaded = True
    reports.take(logged(10, test_loss=3))
    assert (reports.scores[-1].metrics, reports.later) == ({"val_loss": 10}, {"test_loss": 3})


def test_a_file_name_template_names_no_epoch():
    assert LineReader([], {}).read("filename: epoch_{epoch:03d}").epoch is None


def test_a_score_at_either_end_of_a_very_long_line_is_read(read):
    many = str([0.123] * 40_000)
    reports, _ = read(f"val_loss: 0.25 predictions: {many}\n{many} val_loss: 0.125\n")
    assert reports == [(1, {"val_loss": 0.25}), (2, {"val_loss": 0.125})]


@pytest.mark.parametrize(
    "line",
    [
        "[W1231 10:00:00.5 socket.cpp:209] [c10d] The hostname of the client socket cannot be retrieved. err=-3",
        "TPU available: False, using: 0 TPU cores",
        "`Trainer.fit` stopped: `max_epochs=4` reached.",
        "loader.py:4: UserWarning: consider num_workers=15 for this loader",
    ],
)  # fmt: skip
def test_a_warning_or_a_banner_has_no_metrics(read, line):
    assert read(f"{line}\n") == ([], {})


@pytest.mark.parametrize(
    ("closing", "scores"), [(0.0002, [0.0001852]), (2.3457, [2.346]), (0.1, [0.0001852, 0.1])]
)
def test_hugging_faces_closing_table_counts_only_if_its_score_is_new(read, closing, scores):
    table = f"***** eval metrics *****\n  epoch = 1.0\n  val_loss = {closing}\n  rows = 9\n"
    reports, later = read(f"{{'val_loss': '{scores[0]}', 'epoch': '1'}}\n", table)
    assert [metrics["val_loss"] for _, metrics in reports] == scores
    assert (reports[-1][1] | later)["rows"] == 9


def test_the_metrics_of_a_reports_own_line_come_first(read):
    ((_, metrics),), _ = read("{'seed': 1, 'workers': 2}\nloss=3 val_loss=4\n")
    assert list(metrics) == ["loss", "val_loss", "seed", "workers"]


def test_the_line_of_the_last_epoch_says_so_and_a_repeated_line_counts_once(read):
    reports, _ = read("epoch 1/2 val_loss=2\n" * 3, "Epoch 2 of 2: val_loss=1\n" * 3)
    assert ([epoch for epoch, _ in reports], read.last) == ([1, 2], [False, True])


def test_a_progress_bar_counts_as_it_last_stood(read):
    def bar(label, done, loss):
        return f"\r{label}{done:3}%|██  | 1/4 [00:01<00:02,  9.5it/s, val_loss={loss}]"

    reports, _ = read(bar("", 0, 9), bar("", 50, 8), bar("", 100, 7), "\n", bar("", 100, 6), "\n")
    assert reports == [(1, {"val_loss": 7}), (2, {"val_loss": 6})]
    # As Lightning draws it: one bar for all epochs, which another interrupts before each new score.
    validation = "\n\rValidation: 100%|██| 4/4 [00:00<00:00, 99it/s]\x1b[A\n"
    first = bar("Epoch 0: ", 100, 5)
    second = bar("Epoch 1: ", 0, 5), validation, bar("Epoch 1: ", 100, 4)
    assert read(first, *second)[0] == [(1, {"val_loss": 5}), (2, {"val_loss": 4})]


def test_patterns_replace_the_usual_forms_once_they_cover_the_objectives(read):
    line = "| end of epoch   2 | time: 3.1s | valid loss  5.52, | valid ppl 250 | iter 40\n"
    patterns = {"val_loss": r"valid loss +(\S+)"}
    assert read(line, patterns=patterns)[0] == [(2, {"val_loss": 5.52})]
    assert read(line, patterns=patterns | {"epoch": r"iter (\d+)"})[0] == [(40, {"val_loss": 5.52})]
    assert read(line, objectives=["time"], patterns=patterns)[0] == [(2, {"time": 3.1, "val_loss": 5.52})]  # fmt: skip


def test_an_objective_is_found_whatever_its_name_and_however_many_others_there_are(read):
    noise = " ".join(f"m{n}=1" for n in range(1000))
    ((_, metrics),), _ = read(f"{noise}\nTest set: Average loss: 0.04\n", objectives=["Average loss"])  # fmt: skip
    assert (len(metrics), metrics["Average loss"]) == (MAX_METRICS + 1, 0.04)


@pytest.mark.parametrize("seed", range(20))
def test_it_makes_no_difference_where_the_output_is_cut(read, seed):
    text = "é\r 5%|█| loss=9]\r 9%|█| loss=8]\n\x1b[31mepoch 1 val_loss: 0.125\x1b[0m\r\n\udcff val_loss=12"
    data, dice = text.encode(errors="surrogateescape"), random.Random(seed)
    cuts = [0, *sorted(dice.sample(range(len(data)), 25)), len(data)]
    pieces = [data[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    assert read(*pieces)[0] == [
        (1, {"loss": 8, "val_loss": 0.125}),
        (2, {"loss": 8, "val_loss": 12}),
    ]


@pytest.mark.parametrize(
    ("versions", "rows"),
    [
        (['{"epoch": 1, "loss": 2}\n{"epoch": 2, "lo', '{"epoch": 1, "loss": 2}\n{"epoch": 2, "loss": 1}\n'], [(1, {"loss": 2}), (2, {"loss": 1})]),
        (["\ufeffepoch,loss,note\r\n1,2,a\r\n", "\ufeffepoch,loss,note\r\n1,2,a\r\nepoch,loss,note\r\n2,,7\r\n"], [(1, {"loss": 2}), (2, {"note": 7})]),
        (["loss\n2\n", "", "loss\n2\n", "acc,loss\n,2\n0.5,1\n"], [(None, {"loss": 2}), (None, {"acc": 0.5, "loss": 1})]),
        (["epoch,loss\n1,3\n2,2\n", "epoch,loss\n3,1\n"], [(1, {"loss": 3}), (2, {"loss": 2}), (3, {"loss": 1})]),
        (["iter\tloss\n0\t9.5\n"], [(None, {"iter": 0, "loss": 9.5})]),
        (["epoch;loss;rows\n1;0,125;1,024\n"], [(1, {"loss": 0.125, "rows": 1.024})]),
    ],
    ids=["a half-written line", "a second header", "written anew with another column", "begun again", "tabs", "semicolons"],
)  # fmt: skip
def test_each_row_of_a_metrics_file_is_read_once(tmp_path, versions, rows):
    file, path, found = MetricsFile(["loss"]), tmp_path / "metrics", []
    for text in versions:
        path.write_bytes(text.encode())
        found += [(row.epoch, row.metrics) for row in file.new_rows(path, is_over=False)]
    assert found == rows
