"""What a release offered to programs is still there, and still hashes as it did."""

import json
import sys

from pydantic import create_model

import dasktrain
from dasktrain.spec.schema.hashed_settings import hashed_form
from dasktrain.spec.schema.trainer import EarlyStopping, Loader, Trainer
from tests.promises.hashes import EVERY_TRAINER_KEY, hashes
from tests.promises.record import FIXTURES
from tests.promises.surface import inherited_hooks, protocol, surface

RELEASED = set((FIXTURES / "released.txt").read_text().splitlines())


def test_every_released_name_flag_key_and_event_field_is_still_offered():
    assert RELEASED - {*surface(), *inherited_hooks()} == set()


def test_the_protocol_changes_only_with_the_version():
    """Master and workers are matched by version. Raise it, then run `record.py protocol`."""
    recorded = json.loads((FIXTURES / "protocols.json").read_text())
    assert recorded.get(dasktrain.__version__) == protocol()


def test_a_released_event_gains_no_field_that_a_stored_one_would_lack():
    released = {line.split(".")[0] for line in RELEASED if line.startswith("event ")}
    required = {line for line in surface() if line.endswith(" is required")}
    assert {line for line in required if line.split(".")[0] in released} <= RELEASED


def test_seeds_identities_and_fingerprints_are_those_of_the_first_release():
    golden, found = json.loads((FIXTURES / "hashes.json").read_text()), hashes()
    if sys.version_info[:2] != (3, 11):  # that hash covers bytecode
        del golden["pickled by Python 3.11"], found["pickled by Python 3.11"]
    assert found == golden


def test_a_new_trainer_key_is_hashed_only_where_it_differs_from_its_default():
    def with_new_key(settings, **more):
        return create_model(settings.__name__, __base__=settings, new=(int, 0), **more)

    later = with_new_key(
        Trainer,
        early_stopping=(with_new_key(EarlyStopping) | None, None),
        loader=(dict[str, with_new_key(Loader)], {}),
    )
    keys = EVERY_TRAINER_KEY | {"stages": None}
    today = hashed_form(Trainer(**keys))
    assert hashed_form(later(**keys)) == hashed_form(later(**keys, new=0)) == today
    assert hashed_form(later(**keys, new=1)) == today | {"new": 1}
    nested = hashed_form(later(**keys | {"early_stopping": {"patience": 2, "new": 1}}))
    assert nested == today | {"early_stopping": today["early_stopping"] | {"new": 1}}
