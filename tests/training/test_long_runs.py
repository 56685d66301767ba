"""Long training through the command line: real kills, real signals, and what is shown."""

import re
import signal

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dasktrain.core.state.events import AttemptLost, CheckpointSaved
from tests.harness import result_of

CODE = """
    import os, time, torch
    import gates
    from dasktrain import stop_signal

    def model():
        nn = torch.nn
        return nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))

    def data():
        inputs = torch.randn(100, 4)
        return {"train": (inputs, (inputs[:, 0] > 0).long())}

    def noise(inputs):
        return inputs + torch.randn(4)

    class Gate:
        def on_batch_end(self, training):
            gates.note("step", training.step)
            while (gates.FOLDER / f"hold-{training.step}").exists() and not stop_signal.has_come():
                time.sleep(0.02)

    class Slow:
        def on_batch_end(self, training):
            if training.step == 7:
                time.sleep(2.1)  # so that the trainer tells its progress
"""
WORKERS = {"transform": {"train": "long:noise"}, "loader": {"train": {"num_workers": 2}}}


def fit(project, **trainer):
    project.write("long.py", CODE)
    trainer = {"epochs": 1, "batch_size": 2, "accumulate": 2, "callbacks": ["long:Gate"]} | trainer
    step = {"name": "fit", "type": "train", "model": "long:model", "data": "long:data"}
    project.pipeline(step | {"trainer": trainer}, grace=120)


def until_step(run, gates, step):
    run.until(lambda: f"step {step}" in gates.notes, f"step {step}")


def assert_same_as_a_calm_run(project):
    calm = project.base / "calm"
    project.cli("run", project.file, "--out", calm)
    histories = [
        next(out.glob("workers/fit/0/history.csv")).read_text() for out in (project.out, calm)
    ]
    assert histories[0] == histories[1]
    assert result_of(project.out) == result_of(calm)


def test_killed_twice_in_its_only_epoch_a_run_loses_only_the_step_it_was_in(project, gates):
    fit(project, checkpoint_seconds=1e-6, **WORKERS)
    for step in (5, 12):
        gates.hold(str(step))
        run = project.start_run()
        until_step(run, gates, step)

        def is_saved(step=step):
            return step - 1 in [each.step for each in project.events("fit", CheckpointSaved)]

        run.until(is_saved, "the checkpoint")
        run.kill()
        project.assert_no_process_is_left()
        gates.release(str(step))
    project.run()
    assert gates.notes == [f"step {step}" for step in sorted([*range(1, 21), 5, 12])]
    assert_same_as_a_calm_run(project)


def test_after_sigterm_no_batch_is_trained_twice_and_all_views_show_steps(project, gates):
    callbacks = ["long:Gate", "long:Slow"]
    fit(project, validate_steps=6, callbacks=callbacks, keep_checkpoints=False, **WORKERS)
    gates.hold("9")
    run = project.start_run()
    until_step(run, gates, 9)
    shown = r"step 7/20, \d+ s left"
    run.until(lambda: re.search(shown, project.cli("status", project.out)), "the progress")
    for runner in run.runners():  # as a queue does that signals all of a job's processes
        for process in runner.children(recursive=True):
            process.send_signal(signal.SIGTERM)
    run.signal(signal.SIGTERM)
    run.ends(143)
    project.assert_no_process_is_left()
    gates.release("9")
    project.run()
    assert gates.notes == [f"step {step}" for step in range(1, 21)]
    assert [event.loss for event in project.events("fit", AttemptLost)] == ["blameless"]
    assert not list(project.out.glob("workers/fit/**/*.zip"))
    assert_same_as_a_calm_run(project)

    (events,) = {file.parent for file in project.out.glob("visual/**/events.out.*")}
    scalars = EventAccumulator(str(events)).Reload().Scalars("val_loss")
    assert [each.step for each in scalars] == [6, 12, 18, 20]
    assert "step" not in project.open()["fit"].best.performance
