"""How much the checkpoints of a large state slow training down.

The speed of a step drifts by far more than checkpoints cost, between runs and within one. The
half period after each checkpoint is therefore compared with the half period before it.
"""

import json

import numpy

from benchmarks.bench import Setup, Unmeasurable, finished_records, fresh_project, measure
from benchmarks.tables import progress, spread, table

_WIDTH, _LAYERS = 2048, 8
"""With Adam's two moments, these layers make a state of 403 MB."""
_CODE = """
    import json, time, torch

    checkpoints = []

    def model(width, layers):
        net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        net.register_state_dict_pre_hook(lambda *_: checkpoints.append(time.monotonic()))
        return net

    class Timed(torch.utils.data.IterableDataset):
        # Ends after so many seconds, and notes when each step and each checkpoint began.
        def __init__(self, width, seconds, note):
            self.row, self.seconds, self.note = torch.ones(width), seconds, note

        def __iter__(self):
            steps = [time.monotonic()]
            while steps[-1] - steps[0] < self.seconds:
                yield from [(self.row, self.row)] * 32
                steps.append(time.monotonic())
            with open(self.note, "w") as file:
                json.dump([steps, checkpoints], file)

    def data(width, seconds, note):
        rows = torch.ones(2, width)
        return {"train": Timed(width, seconds, note), "val": (rows, rows)}
"""


def _times_of_a_run(width: int, period: float) -> tuple[list[float], list[float]]:
    """When each step began, and each checkpoint."""
    with fresh_project() as project:
        project.write("large.py", _CODE)
        note = project.base / "times.json"
        trainer = {"epochs": 1, "optimizer": {"lr": 1e-6}, "checkpoint_seconds": period}
        step = {"name": "search", "type": "train", "trainer": trainer}
        step["model"] = {"type": "large:model", "width": width, "layers": _LAYERS}
        step["data"] = {"type": "large:data", "width": width, "seconds": 7 * period}
        step["data"]["note"] = str(note)
        project.pipeline(step)
        measure(lambda: project.start_run(cpus=1))
        finished_records(project, 1)
        steps, checkpoints = json.loads(note.read_text())
    return steps, checkpoints


def _share_added(steps: list[float], checkpoints: list[float], period: float) -> float:
    """The share of time that checkpoints add, leaving out the first period as a warm-up."""
    half = period / 2
    inside = [at for at in checkpoints if steps[0] + period < at - half and at + half < steps[-1]]
    if not inside:
        raise Unmeasurable("the trial made no checkpoint while it trained")
    done = [numpy.interp([at - half, at, at + half], steps, range(len(steps))) for at in inside]
    before, after = numpy.diff(done).sum(axis=0)
    return float(2 * before / (before + after) - 1)


def checkpoints(setup: Setup) -> str:
    width, period = (16, 0.5) if setup.quick else (_WIDTH, 30)
    shares = []
    for _ in range(setup.runs):
        shares.append(_share_added(*_times_of_a_run(width, period), period))
        progress(f"checkpoints add {shares[-1]:.1%}")
    title = "a state of 400 MB"
    rows = [["a checkpoint every 30 s", spread(shares, "{:.1%}")]]
    return table([title, "training time added"], rows)
