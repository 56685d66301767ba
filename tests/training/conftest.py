import itertools

import pytest
import torch

from tests.training.local_trial import LocalTrial

OWN = "tests.training.project"


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trial(tmp_path):
    """Makes trials. Without a model or data they learn three blobs with a small network."""
    numbers = itertools.count()

    def make(trainer=None, *, model=f"{OWN}:net", data=f"{OWN}:blobs", **more):
        desc = {"model": model, "data": data, "trainer": trainer or {}}
        return LocalTrial(tmp_path / f"trial{next(numbers)}", desc, **more)

    return make
