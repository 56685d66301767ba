import pytest

from dasktrain.store.layout import RunFolder
from dasktrain.views.result_files import Views
from tests.core.simulation import Crash, Simulation, pipeline, search


def test_views_make_only_changed_trials_anew(tmp_path, monkeypatch):
    simulation = Simulation(pipeline(search(trials=300)))
    with pytest.raises(Crash):
        simulation.run(crash_after=2000)
    run, done = simulation.state(), len(simulation.log)
    views = Views(RunFolder(tmp_path), run)
    views.render().write()
    assert not views.render().files
    simulation.run()
    for _, event in simulation.log[done : done + 12]:
        run.steps["search"].apply(event)
    made = []
    monkeypatch.setattr(
        "dasktrain.views.result_files._cells", lambda record: made.append(record) or {}
    )
    views.render()
    assert 1 <= len(made) <= 3
