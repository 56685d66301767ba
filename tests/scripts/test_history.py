import json

from dasktrain.protocol.attempt_types import Outcome
from dasktrain.scripts.saving.history import History, dump_outcome, load_outcome, read_history

STORED_BY_0_8_0 = {
    "performance": {"val_loss": 0.5},
    "later_metrics": {"test_loss": 0.6},
    "where_it_looked": None,
    "what_it_read": None,
    "error": None,
    "weights": None,
    "paused": False,
    "missing_module": None,
    "seeds_itself": False,
    "scored_epoch": 3,
    "restart": None,
    "ends_pausing": False,
}


def test_an_outcome_that_0_8_0_stored_loads_and_is_stored_alike(tmp_path):
    (tmp_path / ".dasktrain").mkdir()
    stored = json.dumps(History(outcome=STORED_BY_0_8_0), default=vars)
    (tmp_path / ".dasktrain/reading.json").write_text(stored)
    outcome = load_outcome(read_history(tmp_path).outcome)
    assert outcome == Outcome({"val_loss": 0.5}, {"test_loss": 0.6}, scored_epoch=3)
    assert outcome.reason == "finished"
    assert dump_outcome(outcome) == STORED_BY_0_8_0
