import pytest

from dasktrain.protocol.slot_messages import Preload
from dasktrain.worker.preloading import preload_for
from tests import steps
from tests.core.simulation import inputs_of, pipeline, search


@pytest.mark.parametrize(
    ("files", "ahead"),
    [
        ({"m.py": '"""Doc."""\nimport os, numpy\nfrom torch.utils import data\nimport mine'}, True),
        ({"m.py": "import torch\npattern = '\\d'"}, True),
        ({"m.py": "import numpy"}, False),
        ({"m.py": "def f(trial):\n    import torch"}, False),
        ({"m.py": "import os\nos.environ['OMP_NUM_THREADS'] = '4'\nimport torch"}, False),
        ({"m.py": "from settings import threads\nimport torch", "settings/threads.py": ""}, False),
        ({"m.py": "import comet_ml\nimport torch"}, False),
        ({"m.py": "import queue\nimport torch", "queue.py": ""}, False),
        ({"m.py": "import torch", "m/__init__.py": "import numpy"}, False),
        ({"m.py": "import torch\ndef"}, False),
        ({"m.py": "import torch\nx = " + "-" * 100_000 + "1"}, False),
    ],
)
@pytest.mark.filterwarnings("error")
def test_torch_is_loaded_ahead_only_for_a_module_that_would_load_it_first(files, ahead):
    plan = inputs_of(pipeline(search())).plans["search"]
    sources = {name: text.encode() for name, text in files.items()}
    assert preload_for(plan, sources.get) == (Preload.TORCH if ahead else Preload.NOTHING)


def test_a_function_can_set_what_torch_reads_at_import_as_a_script_can(project):
    project.write("settings/threads.py", """
        import os, sys
        assert "torch" not in sys.modules
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
    """)  # fmt: skip
    project.write("before.py", """
        from settings import threads
        import torch

        def train(trial):
            return {"loss": 0, "threads": torch.get_num_threads()}
    """)  # fmt: skip
    project.write("after.py", """
        import os, torch
        os.environ["TORCH_COMPILE_DISABLE"] = "1"

        def train(trial):
            import torch._dynamo
            return {"loss": 0, "disabled": int(torch._dynamo.config.disable)}
    """)  # fmt: skip
    project.pipeline(
        steps.train("", name="before") | {"function": "before:train"},
        steps.train("", name="after") | {"function": "after:train", "from": None},
    )
    project.run()
    assert project.open()["before"].best.performance["threads"] == 2
    assert project.open()["after"].best.performance["disabled"] == 1
