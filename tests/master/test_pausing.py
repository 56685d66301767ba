"""Functions and scripts that pause at rungs and run in folds, with real processes and kills."""

import json
import shutil

import pytest

import dasktrain
from dasktrain.core.state.events import TrialPaused
from tests.harness import result_of

POINTS = [0.5, 0.75, 0.25, 1.0]
SCRIPT = {"run": "python rungs.py", "checkpoint": "last.json", "resume": "--resume {checkpoint}"}


@pytest.fixture
def rungs(project, gates):
    project.copy("tests/sample_projects/scripts")
    return project


def search(**keys):
    work = {} if "command" in keys else {"function": "rungs:train"}
    return {
        "name": "s",
        "type": "search",
        "sampler": "grid",
        "pruner": {"type": "asha", "pause": True, "reduction_factor": 2},
        "reproducible": 2,
        "objectives": {"loss": "min"},
        "space": {"params.x": {"choice": POINTS}},
        **work,
        **keys,
    }


def epochs_run(gates, trial):
    return [int(note.split()[1]) for note in gates.notes if note.split()[0] == trial]


def assert_the_curves_are_whole(step, shift=0):
    for record in step.records:
        losses = [8]
        for _ in range(record.current_epoch):
            losses.append(losses[-1] / 2 + record.hps["params.x"] + shift)
        assert [row["loss"] for row in record.history] == losses[1:]
    assert (step.best.hps, step.best.current_epoch) == ({"params.x": 0.25}, 5)
    assert (step.records[3].status, step.records[3].current_epoch) == ("pruned", 1)


@pytest.mark.parametrize("how", ["with", "after", "never", "unread"])
def test_a_function_pauses_however_it_saves_and_is_told_if_it_does_not(rungs, gates, how):
    rungs.pipeline(search(params={"how": how}))
    said = rungs.run()
    assert_the_curves_are_whole(rungs.open()["s"])
    assert said.count("without a checkpoint") == (how == "never")
    assert (epochs_run(gates, "0.25-None") == [1, 2, 3, 4, 5]) == (how in ("with", "after"))
    assert said.count("began again") == (how == "unread")
    assert len(list(rungs.out.glob("workers/s/*/.dasktrain"))) == 1


def test_a_function_in_two_processes_pauses(rungs):
    rungs.pipeline(
        search(
            processes=2,
            space={"params.x": {"choice": POINTS[1:3]}},
            pruner={"type": "asha", "pause": True, "first_rung": 2},
        )
    )
    assert "without a checkpoint" not in rungs.run()
    records = rungs.open()["s"].records
    assert [(each.status, each.current_epoch) for each in records] == [
        ("pruned", 2),
        ("finished", 5),
    ]


@pytest.mark.parametrize("nap", [0, 0.4], ids=["without a break", "slower"])
def test_a_script_pauses_and_goes_on_from_its_own_checkpoint(rungs, gates, nap):
    rungs.pipeline(search(command=SCRIPT | {"model": "model.json"}, params={"nap": nap}))
    assert "without a checkpoint" not in rungs.run()
    assert_the_curves_are_whole(rungs.open()["s"])
    assert epochs_run(gates, "0.25-None").count(1) == 1
    best = rungs.open()["s"].best
    assert (best.performance["test_loss"], json.loads(best.load_model().read_text())["epoch"]) == (
        7,
        5,
    )


@pytest.mark.parametrize("keys", [{}, {"folds": 2}], ids=str)
def test_a_function_whose_last_epoch_is_a_rung_finishes(rungs, keys):
    pruner = {"type": "asha", "first_rung": 5, "pause": not keys}
    rungs.pipeline(search(pruner=pruner, reproducible=1, **keys))
    said = rungs.run()
    assert "it failed as it resumed from its pause: UnboundLocalError" in said
    step = rungs.open()["s"]
    assert step.best.hps == {"params.x": 0.25}
    assert "error" not in {record.status for record in step.records}


def test_a_script_without_a_checkpoint_is_refused_but_auto_prunes_it(rungs):
    rungs.pipeline(search(command="python rungs.py"))
    assert "a paused trial needs a checkpoint" in rungs.run(status=2)
    rungs.pipeline(search(command="python rungs.py --fold={fold}", pruner="auto", folds=2))
    assert "s: pruner: auto is {type: asha" in rungs.run()
    assert_the_curves_are_whole(rungs.open()["s"], shift=0.5)
    assert "auto" not in (rungs.out / "pipeline.yaml").read_text()


def test_paused_folds_go_on_after_kills_on_other_nodes_and_are_reused(rungs, gates):
    test = {"name": "test", "type": "evaluate", "function": "rungs:score"}
    rungs.pipeline(search(folds=2), test, reuse=True)
    gates.hold("0.25-1-2", "0.25-0-5")
    master = rungs.start_master()
    worker = rungs.start_worker(cpus=2)
    gates.reached(master, "0.25-1-2")
    master.until(lambda: any(each.part is None for each in rungs.events("s", TrialPaused)))
    master.kill()
    worker.kill()
    assert "paused" in rungs.cli("status", rungs.out)
    gates.release("0.25-1-2")
    run = rungs.start_run(cpus=1)
    gates.reached(run, "0.25-0-5")
    run.kill()
    gates.release("0.25-0-5")
    rungs.run()

    step = rungs.open()["s"]
    assert_the_curves_are_whole(step, shift=0.5)
    saved = [json.loads(path.read_text()) for path in step.best.load_model()]
    assert saved == [{"fold": 0, "of": 2}, {"fold": 1, "of": 2}]
    assert [part.fold for part in step.best.parts] == [0, 1]
    assert rungs.open()["test"].best.performance == pytest.approx(
        {"loss": 0.5, "loss_std": 0.5**0.5}
    )
    assert "fold_1 --- attempt 2" in rungs.cli("logs", rungs.out, "s", step.best.worker_id)

    trained, again = epochs_run(gates, "0.25-0"), rungs.out.with_name("again")
    rungs.cli("run", rungs.file, "--out", again)
    assert result_of(again) == result_of(rungs.out)
    assert epochs_run(gates, "0.25-0") == trained
    assert not any(record.attempts for record in dasktrain.open_run(again)["s"].records)

    calm = rungs.base / "elsewhere" / "calm"
    rungs.cli("run", rungs.file, "--out", calm, "--cpus", 1)
    assert result_of(calm) == result_of(rungs.out)

    # As if the master had died between recording the point's end and joining its models.
    shutil.rmtree(step.best.folder / ".dasktrain")
    shutil.rmtree(step.best.weights_path)
    trained = epochs_run(gates, "0.25-0")
    rungs.run()
    assert (result_of(rungs.out), epochs_run(gates, "0.25-0")) == (result_of(calm), trained)
