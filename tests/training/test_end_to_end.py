"""The trainer within real runs."""

import json
import shutil
import subprocess
import sys

import torch

import dasktrain
from tests.training.local_trial import REPOSITORY
from tests.training.samples import reviews, stripes, write_table

PREDICT = """
import json, sys
import dasktrain

best = dasktrain.open_run(sys.argv[1])["test"].best
print(json.dumps(best.predict("new.csv")))
"""


def test_the_csv_example_and_a_prediction_in_a_fresh_process(tmp_path):
    project = shutil.copytree(
        REPOSITORY / "examples/csv", tmp_path / "project", ignore=shutil.ignore_patterns("runs")
    )
    run = dasktrain.run(project / "pipeline.yaml", out=tmp_path / "run", cpus=1)
    assert run["test"].best.performance["test_accuracy"] > 0.9
    assert [len(record.parts) for record in run["search"].kept] == [5] * 3
    assert run["blend"].best.performance["val_loss"] <= run["search"].best.performance["val_loss"]

    header, *rows = (line.split(",") for line in (project / "wine.csv").read_text().splitlines())
    write_table(tmp_path / "new.csv", [row[:-1] for row in (header, rows[0], rows[-1])])
    (project / "wine.csv").unlink()
    command = [sys.executable, "-c", PREDICT, tmp_path / "run"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == ["class_0", "class_2"]


def test_images_and_text(tmp_path):
    write_table(tmp_path / "pictures/list.csv", stripes(tmp_path / "pictures"))
    stripes(tmp_path / "unseen", count=10, seed=1)
    write_table(tmp_path / "reviews.csv", reviews(120))
    images = {"type": "images", "path": "pictures/list.csv", "splits": {"test": "unseen"}}
    text = {"type": "text", "path": "reviews.csv", "test_split": 0.2}
    pipeline = {
        "name": "both",
        "defaults": {"trainer": {"epochs": 15, "batch_size": 8, "optimizer": {"lr": 0.01}}},
        "steps": [
            {"name": "images", "type": "train", "model": "cnn", "data": images},
            {"name": "images_test", "type": "evaluate"},
            {"name": "text", "type": "train", "model": {"type": "lstm", "width": 8}, "data": text},
            {"name": "text_test", "type": "evaluate"},
        ],
    }
    run = dasktrain.run(pipeline, out=tmp_path / "run", cpus=1, project=tmp_path)
    for step in ("images_test", "text_test"):
        assert run[step].best.performance["test_accuracy"] >= 0.9
    assert isinstance(run["text_test"].best.load_model().lstm, torch.nn.LSTM)


def test_real_kills_of_a_trial_with_workers_and_of_one_of_two_processes(tmp_path):
    def step(name, trainer, rank=0):
        """Its process gets SIGKILL in epoch 3, unless the file `name` exists."""
        kill = {"type": "project:Fail", "rank": rank, "epoch": 3, "marker": str(tmp_path / name)}
        return {
            "name": name,
            "type": "train",
            "seed": 1,
            "model": {"type": "project:net", "noisy": True},
            "data": "project:blobs",
            "trainer": {"epochs": 4, "checkpoint_seconds": 0, "callbacks": [kill], **trainer},
        }

    (tmp_path / "spared").touch()
    (tmp_path / "code").mkdir()
    shutil.copy(REPOSITORY / "tests/training/project.py", tmp_path / "code")
    noisy = {"transform": "project:jitter", "loader": {"num_workers": 2}, "scheduler": "cosine"}
    steps = [
        step("spared", noisy),
        step("killed", noisy),
        step("rank", dict.fromkeys(noisy) | {"processes": 2}, rank=1),
    ]
    pipeline = {"name": "kill", "steps": steps}
    run = dasktrain.run(pipeline, out=tmp_path / "run", cpus=1, project=tmp_path / "code")

    whole, killed, rank = (run[each["name"]].best for each in steps)
    assert (whole.attempts, killed.attempts, rank.attempts) == (1, 2, 2)
    assert killed.history == whole.history
    weights = [torch.load(record.weights_path) for record in (killed, whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert "epoch 1:" in (killed.folder / "log.txt").read_text()
    assert [row["epoch"] for row in rank.history] == [1, 2, 3, 4]
