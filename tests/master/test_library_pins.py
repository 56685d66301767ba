"""Which version of a library a step is held to, and how the user gets another accepted."""

from types import SimpleNamespace

import pytest

from dasktrain.core.state.run_state import RunState
from dasktrain.launch.admission import Drift
from dasktrain.launch.request import UpdateFlags
from dasktrain.master.provenance import take_libraries
from dasktrain.project.libraries import Library
from tests.core.simulation import inputs_of
from tests.harness import write_files_in
from tests.steps import train


def run_with(**keys):
    run = RunState.beginning(inputs_of({"steps": [train("quick")], **keys}, "code").stored)
    recorder = SimpleNamespace(run=run, record=run.apply)
    return run, lambda *library: take_libraries(recorder, "fit", (Library(*library),))


def test_the_first_node_decides_if_the_head_node_has_none_until_keep_results():
    run, objection_to = run_with()
    assert objection_to("only-on-nodes", "2.0+cu128", None) is None
    assert objection_to("only-on-nodes", "2.0+cpu", None) is None
    assert "--keep-results" in objection_to("only-on-nodes", "3.0", None)
    assert Drift.of(run, run.inputs, UpdateFlags()).event_for(run) is None
    run.apply(Drift.of(run, run.inputs, UpdateFlags(keep_results=True)).event_for(run))
    assert objection_to("only-on-nodes", "3.0", None) is None
    assert objection_to("only-on-nodes", "2.0", None)


@pytest.mark.parametrize(
    ("allowed", "counts"), [("all", False), (["My_Lib"], False), (["x"], True)]
)
def test_may_differ_frees_a_library_between_nodes_and_between_starts(tmp_path, allowed, counts):
    run, objection_to = run_with(may_differ=allowed)
    metadata = "my_lib-1.dist-info/METADATA"
    write_files_in(tmp_path, {metadata: "Name: my-lib\nVersion: 1\n"})
    assert bool(objection_to("my-lib", "2", str(tmp_path))) == counts
    assert objection_to("my-lib", "1", str(tmp_path)) is None
    write_files_in(tmp_path, {metadata: "Name: my-lib\nVersion: 3\n"})
    assert bool(Drift.of(run, run.inputs, UpdateFlags()).lines) == counts
