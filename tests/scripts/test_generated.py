"""Scripts with every mix of habits, paused and killed, end as undisturbed ones do."""

import json
import random

import pytest

from dasktrain.core.state import events
from dasktrain.errors import TrialError
from tests.scripts import habits
from tests.scripts.simulation import Master

BATCH = 50


def simulate(folder, seed, script, **options):
    """Returns how its attempts ended."""
    master = Master(folder / str(seed), habits.source(script), script.command, score=script.score, pauses=seed % 4 > 0, **options)  # fmt: skip
    if script.kept is None:
        with pytest.raises(TrialError, match="only at the end"):
            master.run(random.Random(seed), kills=seed % 3)
        return master.ends
    record, model = master.run(random.Random(seed), kills=seed % 3)
    found = (record["metrics"]["val_loss"], record["epoch"], model["trained"], master.history)
    expected = (model["val_loss"], script.kept, script.kept, dict(enumerate(script.curve, 1)))
    assert found == expected, (seed, script, master.ends)
    return master.ends


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.system) for n in range(BATCH, 1000, BATCH))]
)
def test_a_python_script_keeps_the_model_and_the_history_of_an_undisturbed_run(tmp_path, first):
    faithful = []
    for seed in range(first, first + BATCH):
        ends = simulate(tmp_path, seed, script := habits.draw(seed))
        if script.resume == "whole" and script.optimizer and script.kept:
            faithful.append(ends)
    # Restarting every trial would pass the checks above too.
    resumed = [ends for ends in faithful if ends and set(ends) <= {"paused", "killed"}]
    assert len(resumed) > len([ends for ends in faithful if ends]) * 0.7


def test_another_program_does_so_too_or_is_refused(tmp_path):
    refused = 0
    for seed in range(1000, 1000 + BATCH):
        gaps = (0.15, *habits.draw(seed).gaps[1:])  # it trains for longer than a poll takes
        try:
            simulate(tmp_path, seed, habits.draw(seed, logs=False, gaps=gaps), is_python=False)
        except TrialError as error:
            assert "does not show which model was scored" in str(error)
            refused += 1
    assert refused < BATCH / 5


WORLD = """
    import os, pathlib, signal, sys, time

    waits = 0
    name = pathlib.Path(sys.argv[0]).stem + sys.argv[1]

    def wait(seconds):
        '''The best trial of each script is killed once, at a place of its own.'''
        global waits
        waits += 1
        time.sleep(seconds)
        mark = pathlib.Path(os.environ["MARKS"], name)
        if name.endswith("=0") and waits == 3 + sum(name.encode()) * 5 % 11 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def make_optimizer():
        import torch
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)

    def make_writer():
        from tensorboardX.writer import SummaryWriter
        return SummaryWriter()
"""


@pytest.mark.parametrize("first", range(2000, 2050, 10))
def test_real_scripts_under_auto_with_kills(project, first):
    project.write("world.py", WORLD)
    # A stand-in that starts quickly. test_loggers.py has the real ones.
    project.write("tensorboardX/__init__.py", "")
    project.write(
        "tensorboardX/writer.py", "class SummaryWriter:\n  def add_scalar(self, *_): pass"
    )
    (marks := project.base / "marks").mkdir()
    project.env["MARKS"] = str(marks)
    scripts, steps = {}, []
    for seed in range(first, first + 10):
        script = habits.draw(seed, optimizer=seed == 2000)  # importing torch takes long
        script = scripts[f"s{seed}"] = script if script.kept else habits.draw(seed, optimizer=False, score="saved")  # fmt: skip
        project.write(f"s{seed}.py", habits.source(script))
        step = {"name": f"s{seed}", "type": "search", "after": [], "from": None, "sampler": "grid", "pruner": "auto"}  # fmt: skip
        step |= {"space": {"params.x": {"choice": [20, 0, 10]}}, "objectives": {"val_loss": "min"}}
        step |= {"command": {"run": f"python s{seed}.py", **script.command}}
        step |= {"reproducible": 1} if seed % 3 else {}  # so that it pauses at each rung
        steps.append(step | ({"score": "best"} if script.score == "best" else {}))
    project.pipeline(*steps)
    master = project.start_run(cpus=6)
    master.until(lambda: len(list(marks.iterdir())) >= 3, "the first kills")
    master.kill()
    project.assert_no_process_is_left()
    project.run(cpus=6)

    for name, script in scripts.items():
        best = project.open()[name].best
        path = best.load_model()
        model = json.loads((path / "weights.json" if path.is_dir() else path).read_text())
        found = (best.hps["params.x"], model["trained"], best.performance["val_loss"])
        assert found == (0, script.kept, model["val_loss"]), script
        assert best.history == [{"epoch": n, "val_loss": v} for n, v in enumerate(script.curve, 1)], script  # fmt: skip
    assert sum(bool(project.events(name, events.TrialPaused)) for name in scripts) >= 6
