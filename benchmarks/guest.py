"""A run on someone else's Dask cluster, where every call and every file passes its scheduler."""

import re
from pathlib import Path
from statistics import median

from benchmarks.bench import Unmeasurable, fresh_project
from benchmarks.races import Setup
from benchmarks.scale import Figures, Sleepers
from benchmarks.tables import Findings, Target
from tests.steps import train
from tests.stock_dask import StockCluster


def guest(setup: Setup) -> Findings:
    trials, megabytes = (32, 20) if setup.quick else (1000, 1024)
    figures = Figures("through a stock `dask scheduler`", "{:.1f}")
    busy = f"{trials:,} one-second trials on 16 slots: busy from the first start to the last end, %"
    own = "the same through dasktrain's own scheduler, %"
    memory = f"a checkpoint of {megabytes:,} MiB, up and down: the scheduler's peak grows by, MB"
    for _ in range(setup.runs):
        for name, is_guest in ((busy, True), (own, False)):
            sleepers = Sleepers(
                trials=trials, naps=1, seconds=1, slots=16, workers=2, is_guest=is_guest
            )
            figures.add(name, 100 * sleepers.run().overall_share())
        figures.add(memory, _growth_of_the_scheduler(megabytes))
    lead = "someone else's scheduler"
    return figures.table(), [
        Target(f"{lead}, 16 slots: busy", median(figures[busy]), "at least", 95, "{:.1f}%"),
        Target(f"{lead}: memory for 1 GB", median(figures[memory]), "under", 100, "{:.0f} MB"),
    ]


def _growth_of_the_scheduler(megabytes: int) -> float:
    """A trial saves, its master is killed, and the next master sends the checkpoint back."""
    with fresh_project("tests/sample_projects/functions") as project:
        project.gates = project.base / "gates"
        project.gates.mkdir()
        project.env["GATES"] = str(project.gates)
        project.pipeline(train("large", params={"megabytes": megabytes}))
        cluster = StockCluster(project)
        cluster.start_workers({})
        before = _megabytes(cluster.scheduler.pid, "VmRSS")
        master = cluster.start_master()
        master.until((project.gates / "saved").exists)
        master.kill()
        cluster.start_master().ends()
        record = project.open()["fit"].best
        if not (record.performance["intact"] and record.attempts == 2):
            raise Unmeasurable("the checkpoint did not come back whole")
        return _megabytes(cluster.scheduler.pid, "VmHWM") - before


def _megabytes(pid: int, field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6
