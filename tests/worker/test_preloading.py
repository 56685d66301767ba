import pytest

from dasktrain.master.preloading import wants_torch
from tests.core.simulation import inputs_of, pipeline, search


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"""Doc."""\nimport os, numpy\nfrom torch.utils import data\nimport mine', True),
        ("import numpy", False),
        ("def f(trial):\n    import torch", False),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch", False),
        ("import mine\nimport torch", False),
        ("import torch\ndef", False),
    ],
)
def test_torch_is_loaded_ahead_only_for_a_module_that_would_load_it_first(source, expected):
    plan = inputs_of(pipeline(search())).plans["search"]
    assert wants_torch(plan, {"m.py": source.encode(), "mine.py": b""}.get) == expected
