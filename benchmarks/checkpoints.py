"""What checkpoints of a large state cost the training that goes on meanwhile."""

import statistics

from benchmarks.bench import finished_records, fresh_project, measure
from benchmarks.races import Setup
from benchmarks.tables import Findings, Target, progress, spread, table

_WIDTH, _LAYERS = 2048, 8
"""With Adam's two moments, these layers make a state of 403 MB."""
_CODE = """
    import time, torch

    def model(width, layers):
        return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))

    class Timed(torch.utils.data.IterableDataset):
        # Ends after so many seconds, and notes the mean time of a step, the first three aside.
        def __init__(self, width, seconds, note):
            self.row, self.seconds, self.note = torch.ones(width), seconds, note

        def __iter__(self):
            times = []
            while len(times) < 5 or times[-1] - times[0] < self.seconds:
                times.append(time.monotonic())
                yield from [(self.row, self.row)] * 32
            with open(self.note, "w") as file:
                print((times[-1] - times[3]) / (len(times) - 4), file=file)

    def data(width, seconds, note):
        rows = torch.ones(2, width)
        return {"train": Timed(width, seconds, note), "val": (rows, rows)}
"""


def _milliseconds_of_a_step(checkpoint_seconds: float, *, quick: bool) -> float:
    width, seconds = (16, 1) if quick else (_WIDTH, 130)
    with fresh_project() as project:
        project.write("large.py", _CODE)
        note = project.base / "seconds"
        trainer = {"epochs": 1, "optimizer": {"lr": 1e-6}, "checkpoint_seconds": checkpoint_seconds}
        step = {"name": "search", "type": "train", "trainer": trainer}
        step["model"] = {"type": "large:model", "width": width, "layers": _LAYERS}
        step["data"] = {"type": "large:data", "width": width, "seconds": seconds, "note": str(note)}
        project.pipeline(step)
        measure(lambda: project.start_run(cpus=1))
        finished_records(project, 1)
        return 1000 * float(note.read_text())


def checkpoints(setup: Setup) -> Findings:
    never, often = [], []
    for _ in range(setup.runs):
        never.append(_milliseconds_of_a_step(1e9, quick=setup.quick))
        often.append(_milliseconds_of_a_step(30, quick=setup.quick))
        progress(f"checkpoints: a step takes {never[-1]:.1f} ms without, {often[-1]:.1f} ms with")
    title = "a state of 400 MB"
    rows = [
        ["no checkpoints", spread(never, "{:.1f}")],
        ["one every 30 s", spread(often, "{:.1f}")],
    ]
    cost = statistics.median(often) / statistics.median(never) - 1
    target = Target(f"{title}: time that checkpoints add", cost, "at most", 0.03, "{:.1%}")
    return table([title, "ms for a step"], rows), [target]
