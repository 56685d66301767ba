"""A run on an external Dask cluster, where every call and every file passes its scheduler."""

import re
from pathlib import Path

from benchmarks.bench import Setup, Unmeasurable, fresh_project
from benchmarks.scale import Figures, Sleepers
from tests.steps import train
from tests.stock_dask import StockCluster


def external_cluster(setup: Setup) -> str:
    trials, megabytes = (32, 20) if setup.quick else (1000, 1024)
    figures = Figures("through a stock `dask scheduler`", "{:.1f}")
    busy = f"{trials:,} one-second trials on 16 slots: busy from the first start to the last end, %"
    own = "the same through dasktrain's own scheduler, %"
    memory = f"a checkpoint of {megabytes:,} MiB, up and down: the scheduler's peak grows by, MB"
    for _ in range(setup.runs):
        for name, is_external in ((busy, True), (own, False)):
            sleepers = Sleepers(
                trials=trials, naps=1, seconds=1, slots=16, workers=2, is_external=is_external
            )
            figures.add(name, 100 * sleepers.run().overall_share())
        figures.add(memory, _growth_of_the_scheduler(megabytes))
    return figures.table()


def _growth_of_the_scheduler(megabytes: int) -> float:
    """The scheduler's growth in MB, as a checkpoint passes it on upload and again on resume."""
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
            raise Unmeasurable("the checkpoint did not come back intact")
        return _megabytes(cluster.scheduler.pid, "VmHWM") - before


def _megabytes(pid: int, field: str) -> float:
    kibibytes = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return int(kibibytes) * 1024 / 1e6
