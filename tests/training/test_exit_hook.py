"""Callbacks see which trial they are in, and hear how each attempt ends."""

import contextlib
import dataclasses
import json
import os
import signal
from pathlib import Path

import pytest
import torch

from dasktrain import stop_signal
from dasktrain.errors import Paused, Pruned, Stopped, TrialError
from dasktrain.protocol.attempt_types import TrialInfo
from tests.harness import ROOT


class Listener:
    """Notes its last two hooks in a file, and brings an end about if it is told to."""

    def __init__(self, path, fail_in=None, rank=0, stop=False):
        self._path, self._fail_in, self._rank, self._stop = Path(path), fail_in, rank, stop

    def _note(self, *words):
        with self._path.open("a") as file:
            file.write(json.dumps(words) + "\n")

    def _fail(self, hook, training):
        if hook == self._fail_in and self._rank in (training.rank, "all"):
            raise LookupError("the user's mistake")

    def on_start(self, training):
        self._fail("on_start", training)

    def on_epoch_start(self, training):
        if self._stop and training.epoch == 2:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_batch_end(self, training):
        self._fail("on_batch_end", training)

    def on_end(self, training):
        self._fail("on_end", training)
        if not training.rank:
            self._note("on_end")

    def on_exit(self, training):
        self._note(training.outcome, training.rank, training.error)
        training.trial.desc.clear()
        self._fail("on_exit", training)


class Introducer(Listener):
    def on_exit(self, training):
        self._note(dataclasses.asdict(training.trial), training.outcome, training.metrics)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InfoWithHost(TrialInfo):
    host: str


def listener(path, kind="Listener", **arguments):
    return [{"type": f"{__name__}:{kind}", "path": str(path), **arguments}]


def notes(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


MISTAKE = ["failed", 0, "LookupError: the user's mistake"]
ENDS = {
    "finished": ({}, {}, None, [["on_end"], ["finished", 0, None]]),
    "pruned": ({}, {"prune_at": 1}, Pruned, [["pruned", 0, None]]),
    "paused": ({}, {"pause_at": 1}, Paused, [["paused", 0, None]]),
    "failed": (
        {"fail_in": "on_batch_end", "rank": "all"},
        {},
        (LookupError, TrialError),
        [MISTAKE],
    ),
}
IN_ONE = {"failed at the start": ({"fail_in": "on_start"}, {}, LookupError, [MISTAKE])}
IN_TWO = {
    "stopped": ({"stop": True}, {}, Stopped, [["stopped", 0, None]]),
    "another failed": ({"fail_in": "on_batch_end", "rank": 1}, {}, TrialError, [MISTAKE]),
}


@pytest.mark.parametrize(
    ("processes", "end"),
    [
        *((1, end) for end in ENDS | IN_ONE),
        *(pytest.param(2, end, marks=pytest.mark.system) for end in ENDS | IN_TWO),
    ],
)
def test_on_exit_is_called_once_however_the_attempt_ends(trial, tmp_path, processes, end):
    arguments, circumstances, raised, heard = (ENDS | IN_ONE | IN_TWO)[end]
    callbacks = listener(tmp_path / "notes", **arguments)
    made = trial({"epochs": 3, "processes": processes, "callbacks": callbacks}, **circumstances)
    cause = "the user's mistake" if "failed" in end else None
    with pytest.raises(raised, match=cause) if raised else contextlib.nullcontext():
        made.run()
    assert notes(tmp_path / "notes") == heard


def test_one_process_hears_of_a_stop(trial, tmp_path, monkeypatch):
    monkeypatch.setattr(stop_signal, "has_come", lambda: True)
    with pytest.raises(Stopped):
        trial({"epochs": 3, "callbacks": listener(tmp_path / "notes")}).run()
    assert notes(tmp_path / "notes") == [["stopped", 0, None]]


def test_a_failing_on_exit_is_logged_and_changes_no_result(trial, tmp_path, capsys):
    plain = trial({"epochs": 2}).run()
    heard = trial({"epochs": 2, "callbacks": listener(tmp_path / "notes", fail_in="on_exit")}).run()
    assert "LookupError: the user's mistake" in capsys.readouterr().out
    assert (heard.performance, heard.reports) == (plain.performance, plain.reports)
    assert heard.desc["model"] == plain.desc["model"]
    torch.testing.assert_close(heard.weights, plain.weights, atol=0, rtol=0)


def test_a_callback_knows_its_trial_in_a_real_run(project):
    path = project.base / "notes"
    project.env["PYTHONPATH"] = str(ROOT)
    project.pipeline(
        {
            "name": "tune",
            "type": "search",
            "trials": 1,
            "folds": 2,
            "model": "tests.training.project:net",
            "data": "tests.training.project:blobs",
            "trainer": {"epochs": 1, "callbacks": listener(path, "Introducer")},
            "space": {"trainer.batch_size": {"choice": [8]}},
        }
    )
    project.run(cpus=1)
    parts = project.open()["tune"].best.parts
    for fold, (info, outcome, metrics) in enumerate(notes(path)[1::2]):
        assert info.pop("desc")["trainer"]["batch_size"] == 8
        where = {"run_name": "run", "step_name": "tune", "number": 0, "fold": fold}
        assert info == where | {"hps": {"trainer.batch_size": 8}, "part": f"fold_{fold}"}
        assert (outcome, metrics) == ("finished", parts[fold].performance)
    assert len(notes(path)) == 4


def test_a_new_fact_reaches_a_callback_with_no_code_in_between(trial, tmp_path):
    path = tmp_path / "notes"
    callbacks = listener(path, "Introducer")
    trial({"epochs": 1, "callbacks": callbacks}, info=InfoWithHost(host="gpu7")).run()
    assert notes(path)[-1][0]["host"] == "gpu7"
