"""One count of a search's epochs serves its budget, with and without pausing."""

from dasktrain.core.search.epochs import EpochCount
from tests.core.simulated_master import EPOCHS
from tests.core.simulation import Simulation, pipeline, search


def test_trials_are_counted_by_position_in_any_order():
    trials = Simulation(pipeline(search(trials=2))).run().steps["search"].trials
    count = EpochCount()
    assert count.totals() == (0, 0, 0)
    count.put(3, trials[1])
    count.put(1, trials[0])
    assert count.totals() == (2 * EPOCHS, EPOCHS, 2)
    assert count.totals(hidden=[3]) == (EPOCHS, EPOCHS, 1)
    count.put(1, None)
    assert count.totals(hidden=[3]) == (0, 0, 0)
