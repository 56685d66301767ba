"""A trial that is killed or stopped at any step ends exactly as one that is not."""

import fcntl
import multiprocessing
import os
import threading
import time
import weakref
import zipfile

import pytest
import torch

from dasktrain import disk, stop_signal
from dasktrain.errors import Pruned, Stopped
from dasktrain.training.checkpoint import saver
from dasktrain.training.checkpoint.files import BEST, CHECKPOINT, SavedState
from tests.training import long_project
from tests.training.local_trial import Killed
from tests.training.long_project import long
from tests.training.project import own
from tests.training.test_resume import JITTER, NOISY, OPTIONS, assert_identical

EACH_STEP = {"epochs": 3, "batch_size": 16, "checkpoint_seconds": 1e-9, "optimizer": {"lr": 0.05}}
WORKERS = {"loader": {"train": {"num_workers": 2}}}
BY_STEPS = {"validate_steps": 3, "warmup": 4, "scheduler": "cosine"}
SETTINGS = OPTIONS | {
    "early_stopping": {"epochs": 9, "early_stopping": {"patience": 2, "min_delta": 10}},
    "validate_every": {"validate_every": 2},
    "validate_steps": JITTER | BY_STEPS,
    "max_steps": {"max_steps": 12, "accumulate": 1, "no_decay": True, "optimizer": "adamw"},
    "steps_and_epoch_scheduler": {"validate_steps": 5, "scheduler": OPTIONS["step"]["scheduler"]},
    "hooks": {"callbacks": [long("ByEpoch"), long("Average")]},
    "hooks_by_steps": {"callbacks": [long("ByEpoch")], "validate_steps": 4},
    "saved_gathering": {"callbacks": [long("GathersAndSaves")]},
    "stop": {"callbacks": [own("StopAt", step=7)]},
}


@pytest.mark.parametrize("option", SETTINGS)
def test_killed_at_each_step(trial, option):
    settings = EACH_STEP | SETTINGS[option]
    whole = trial(settings | {"checkpoint_seconds": 1000}, model=NOISY).run()
    is_slow = option in ("workers", "persistent_workers", "compile")
    resumed = trial(settings, model=NOISY).run_with_kills_at_steps(
        [6, 8] if is_slow else range(1, 9)
    )
    assert_identical(resumed, whole)


def test_sums_of_errors_do_not_depend_on_when_the_checkpoints_fall(trial):
    more = {"model": own("net", outputs=1), "data": own("blobs", task="regression", count=700)}
    settings = EACH_STEP | {"epochs": 1, "batch_size": 2}
    whole = trial(settings | {"checkpoint_seconds": 0}, **more).run()
    assert_identical(trial(settings, **more).run_with_kills_at_steps([3, 256, 300]), whole)


STREAMS = {
    "replayed": (long("data", kind="Shuffling"), {}),
    "random_transform": (long("data", kind="Shuffling"), JITTER),
    "same_generator": (long("data", kind="Shuffling", draw="torch"), {}),
    "workers": (long("data", kind="Shuffling", draw="torch"), JITTER | WORKERS),
    "by_steps": (long("data", kind="Shuffling", draw="torch", count=64), {"validate_steps": 4}),
    "endless": (
        long("data", kind="Shuffling", draw="torch", endless=True),
        JITTER | BY_STEPS | {"epochs": None, "max_steps": 10},
    ),
    "seeking": (long("data", kind="Seeking"), JITTER | {"accumulate": 2}),
    "seeking_by_steps": (long("data", kind="Seeking", count=64), JITTER | {"validate_steps": 2}),
    "reshuffling": (long("data", kind="Reshuffling"), {}),
    "reshuffling_by_steps": (long("data", kind="Reshuffling", count=64), {"validate_steps": 2}),
    "returning": (long("data", kind="Returning"), {}),
    "returning_by_steps": (long("data", kind="Returning", count=64), {"validate_steps": 3}),
    "gradients": (long("data", kind="Shuffling", count=64), {"callbacks": [long("ByEpoch")]}),
}


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_is_killed_at_each_step(trial, stream, capsys):
    data, settings = STREAMS[stream]
    whole = trial(EACH_STEP | settings | {"checkpoint_seconds": 0}, model=NOISY, data=data).run()
    resumed = trial(EACH_STEP | settings, model=NOISY, data=data)
    resumed.run_with_kills_at_steps([2, 4] if stream == "workers" else range(1, 9))
    assert_identical(resumed, whole)
    assert "continuing after step 2\n" in capsys.readouterr().out


@pytest.mark.system
@pytest.mark.parametrize("data", [own("blobs"), long("data", kind="Shuffling", count=65)])
def test_two_processes_are_killed_twice_in_an_epoch(trial, data, capfd):
    settings = EACH_STEP | JITTER | {"epochs": 2, "processes": 2, "accumulate": 2}
    whole = trial(settings | {"checkpoint_seconds": 0}, model=NOISY, data=data).run()
    resumed = trial(settings, model=NOISY, data=data).run_with_kills_at_steps([4, 5])
    assert_identical(resumed, whole)
    assert "continuing after step 5" in capfd.readouterr().out


@pytest.mark.parametrize("kind", ["Noted", "Seeking"])
def test_going_on_reads_no_sample_that_was_done(trial, kind):
    settings = EACH_STEP | {"epochs": 1}
    resumed = trial(settings, model=own("asking"), data=long("data", kind=kind), kill_at_step=3)
    with pytest.raises(Killed):
        resumed.run()
    long_project.READ.clear()
    resumed.kill_at_step, resumed.cache = None, {}
    resumed.run()
    assert len(set(long_project.READ)) == len(long_project.READ) == 70 - 3 * 16


@pytest.mark.parametrize(
    ("settings", "data", "hint"),
    [
        ({"callbacks": [long("Gathers")]}, own("blobs"), "the callback Gathers changes"),
        ({"callbacks": [long("SavesTooLittle")]}, own("blobs"), "the callback SavesTooLittle"),
        ({"callbacks": [long("GathersInAnArray")]}, own("blobs"), "the callback GathersInAn"),
        ({"callbacks": [long("HasStateLate")]}, own("blobs"), "the callback HasStateLate has no"),
    ],
)
def test_what_cannot_be_saved_inside_an_epoch_goes_on_from_its_start(
    trial, settings, data, hint, capsys
):
    whole, resumed = (trial(EACH_STEP | settings, model=NOISY, data=data) for _ in range(2))
    assert_identical(resumed.run_with_kills_at_steps([2, 7]), whole.run())
    assert f"no checkpoint is taken inside an epoch, as {hint}" in capsys.readouterr().out
    assert whole.saves_on_request is False


class HoldsAnInferenceTensor:
    def __init__(self):
        with torch.inference_mode():
            self.reference = torch.ones(2)

    def on_batch_end(self, training):
        pass

    on_epoch_end = on_batch_end


def test_a_callback_may_hold_a_tensor_from_inference_mode(trial):
    settings = EACH_STEP | {"callbacks": [f"{__name__}:HoldsAnInferenceTensor"]}
    whole, resumed = (trial(settings, model=NOISY, data=own("blobs")) for _ in range(2))
    assert_identical(resumed.run_with_kills_at_steps([2]), whole.run())


@pytest.mark.parametrize("settings", [{}, {"validate_steps": 2}])
def test_asked_to_stop_at_any_moment_it_trains_no_batch_twice(trial, settings, monkeypatch):
    """The trainer asks after each step, before each batch of a validation, and after each report."""
    settings = EACH_STEP | JITTER | settings | {"epochs": 2, "checkpoint_seconds": 1000}
    more = {"model": NOISY, "data": long("data", kind="Noted")}
    settings |= {"callbacks": [long("ByEpoch")]}
    whole = trial(settings, **more).run()
    for moment in range(12):
        long_project.READ.clear()
        resumed, answers = trial(settings, **more), iter([False] * moment)
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            patch.setattr(stop_signal, "has_come", lambda answers=answers: next(answers, True))
            resumed.run()
        assert_identical(resumed.run(), whole)
        assert sorted(long_project.READ) == sorted([*range(70)] * 2)


@pytest.mark.system
def test_one_process_that_is_signalled_stops_both_at_the_same_step(trial, tmp_path):
    steps = tmp_path / "steps"
    callback = long("Signalled", file=str(steps), steps=[3], rank=1)
    settings = {"epochs": 1, "batch_size": 16, "processes": 2, "callbacks": [callback]}
    resumed = trial(settings, model=NOISY)
    with pytest.raises(Stopped):
        resumed.run()
    resumed.run()
    assert steps.read_text().split() == ["1", "2", "3", "4", "5"]
    assert_identical(resumed, trial(settings, model=NOISY).run())


def test_a_stream_counts_its_epochs_within_a_trial_and_not_into_the_next(trial):
    cache, orders = {}, []
    for _ in range(2):
        long_project.READ.clear()
        data = long("data", kind="Reshuffling", count=32)
        trial({"batch_size": 16, "max_steps": 5}, data=data, cache=cache).run()
        orders.append(list(long_project.READ))
    assert orders[0] == orders[1]
    assert orders[0][:32] != orders[0][32:64]


def test_a_last_batch_of_one_row_has_its_axis_when_the_trial_goes_on_there(trial):
    settings = EACH_STEP | {"loss": own("scaled_loss", by=1)}
    more = {"model": long("Squeezing", in_features=4, out_features=3)}
    more["data"] = own("blobs", count=65)
    resumed = trial(settings, **more).run_with_kills_at_steps([4])
    assert_identical(resumed, trial(settings, **more).run())


def test_the_workers_of_a_stream_that_goes_on_outlive_the_stop_signal(trial):
    settings = EACH_STEP | WORKERS | {"callbacks": [long("SignalsTheWorkers", step=4)]}
    data = long("data", kind="Shuffling", count=200)
    assert len(trial(settings, data=data).run_with_kills_at_steps([2]).reports) == 3


def test_a_process_that_is_forked_during_a_commit_does_not_keep_its_lock(tmp_path):
    with disk.locked(tmp_path):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        worker.start()
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        assert fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
    finally:
        os.close(descriptor)
        worker.kill()
        worker.join()


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(saver, "LARGE_BYTES", 0)


def test_a_large_state_keeps_the_best_weights_on_disk_and_in_step_with_the_checkpoint(trial, large):
    scripted = {"callbacks": [own("Scripted", values=[3, 1, 2])], "checkpoint_seconds": 0}
    whole, resumed, pruned = (
        trial(EACH_STEP | scripted, objectives={"val_score": "min"}) for _ in range(3)
    )
    assert whole.run().performance["val_score"] == 1
    assert_identical(resumed.run_with_kills([2, 3, "end"]), whole)
    pruned.prune_at = 2
    with pytest.raises(Pruned):
        pruned.run()
    assert len(SavedState.read(pruned.folder / BEST).history) == 1
    assert not list(pruned.workspace.iterdir())


def test_training_goes_on_while_a_large_state_is_written_and_makes_no_second_copy(
    trial, large, monkeypatch
):
    copies, most, steps_meanwhile = [], [], []
    may_write, made, write = threading.Event(), SavedState.__init__, SavedState.write

    def note(self, *arguments):
        most.append(sum(each() is not None for each in copies))
        made(self, *arguments)
        copies.append(weakref.ref(self))

    def slowly(self, path):
        assert may_write.wait(60)
        write(self, path)

    def count_steps():
        if not may_write.is_set():
            steps_meanwhile.append(len(copies))
        if len(steps_meanwhile) == 4:
            may_write.set()
        return False

    monkeypatch.setattr(SavedState, "__init__", note)
    monkeypatch.setattr(SavedState, "write", slowly)
    monkeypatch.setattr(stop_signal, "has_come", count_steps)
    trial(EACH_STEP).run()
    assert steps_meanwhile == [0, 1, 1, 1]
    assert len(most) > 4
    assert not any(most)


def test_a_finished_trial_keeps_no_optimizer_and_on_request_only_its_weights(trial):
    settings = EACH_STEP | {"checkpoint_seconds": 0}
    running = trial(settings, kill_at=3)
    with pytest.raises(Killed):
        running.run()
    kept, bare = trial(settings).run(), trial(settings | {"keep_checkpoints": False}).run()
    weights = sum(each.nbytes for each in kept.weights.values())
    sizes = [SavedState.read(each.folder / CHECKPOINT).size for each in (running, kept)]
    assert sizes[0] - sizes[1] >= 2 * weights
    assert "parameters.npz" in zipfile.ZipFile(kept.folder / BEST).namelist()
    assert not list(bare.folder.glob("*.zip"))
    torch.testing.assert_close(bare.weights, kept.weights, atol=0, rtol=0)
