"""Trials that older code made are marked wherever they are shown."""

import csv
import io

import pytest

from dasktrain.cli.summary import summary
from dasktrain.results.comparing import Comparison
from dasktrain.results.report.contents import contents
from dasktrain.results.run import Run
from dasktrain.store.layout import RunFolder
from dasktrain.views.records import Describer
from dasktrain.views.result_files import Views
from tests.core.simulation import Simulation, pipeline
from tests.core.test_decisions import grid


def mixed_run(folder):
    """Trial 0, the better one, is of older code."""
    simulation = Simulation(pipeline(grid([0.3], keep=2)))
    simulation.run()
    simulation.update(pipeline(grid([0.3, 2], keep=2)), "two", update=True, keep_results=True)
    return Describer(RunFolder(folder), simulation.run(), alive=False)


@pytest.fixture
def mixed(tmp_path):
    return mixed_run(tmp_path)


def test_in_the_summary_and_in_a_comparison(mixed):
    _, tally, old, _, new, *_ = summary(mixed)
    assert tally.endswith("2 finished (1 by older code)")
    assert old.startswith("  #0 (older code)  loss=")
    assert new.startswith("  #1  loss=")
    rows = (row for section in Comparison([mixed]).sections() for row in section.rows)
    assert next(row.cells for row in rows if row.name == "best") == ["#0 (older code)"]


def test_in_the_files_the_frames_and_the_report(mixed):
    files = Views(mixed.folder, mixed.run).render().files
    table = "".join(files[mixed.folder.step_output("search") / "trials.csv"])
    assert [row["outdated"] for row in csv.DictReader(io.StringIO(table))] == ["older code", ""]
    assert [each["outdated"] for each in mixed.everything()["search"]] == ["older code", None]
    run = Run(mixed, {})
    assert run["search"].best.outdated == "older code"
    for frame in (run.dataframe(), run.history()):
        assert set(frame.dropna(subset="outdated").worker_id) == {0}
    report = contents(mixed)["steps"][0]["trials"]
    place = report["fields"].index("outdated")
    assert [trial[place] for trial in report["rows"]] == ["older code", None]
