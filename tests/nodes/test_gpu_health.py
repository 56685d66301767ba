"""GPUs that are broken, busy or too small. Their errors are injected: no test has such a GPU."""

import json

import pytest

from dasktrain.core.state.events import AttemptLost, AttemptStarted
from tests.nodes.test_gpus import unique_ids
from tests.steps import grid, search, train
from tests.stock_dask import starting_with

ECC = "CUDA error: uncorrectable ECC error encountered"
NO_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB"
WORK = """
    import os, time, torch, trials

    def fails_on(trial):
        if trial.params["gpu"] in ("any", os.environ["CUDA_VISIBLE_DEVICES"]):
            trials.note("failed")
            raise RuntimeError(trial.params["error"])
        trials.wait_for("failed")
        return {"loss": trial.params.get("x", 0)}
"""
# A GPU's first kernel raises what the file of its name says. One that is only full has room next.
PRETEND_CUDA = """
import os, pathlib, sys
if "dasktrain.runner.process.fork_server" in " ".join(sys.orig_argv):
    import torch
    gates, ones = pathlib.Path(os.environ["GATES"]), torch.ones

    def ones_on_a_gpu(*size, device=None, **more):
        if str(device).startswith("cuda"):
            (gates / f"probe-{os.getpid()}").touch()
            fault, device = gates / os.environ["CUDA_VISIBLE_DEVICES"], None
            if fault.exists():
                error = fault.read_text()
                if "out of memory" in error:
                    fault.unlink()
                raise RuntimeError(error)
        return ones(*size, device=device, **more)

    torch.ones, torch.backends.cuda.is_built = ones_on_a_gpu, lambda: True
"""


def failing(project, gpu, error, **keys):
    project.write("work.py", WORK)
    step = search("", trials=10, retries=0, params={"gpu": gpu, "error": error})
    project.pipeline(step | {"function": "work:fails_on"} | keys)


def outcomes(project, step="search"):
    return [(record.status, *record.devices) for record in project.open()[step].records]


def test_with_one_broken_gpu_of_two_every_trial_finishes_on_the_other(functions):
    bad, good = unique_ids(2)
    failing(functions, bad, ECC)
    said = functions.run("--gpu-ids", f"{bad},{good}")
    assert outcomes(functions) == [("finished", good)] * 10
    assert said.count(f"is ruled out for this run: RuntimeError: {ECC}") == 1
    assert f"GPU {bad} of " in functions.cli("status", functions.out)


def test_with_no_working_gpu_the_run_fails_and_no_trial_does(functions):
    failing(functions, "any", ECC)
    said = functions.run("--gpu-ids", ",".join(unique_ids(2)), status=1)
    assert "this machine cannot run it: too few of its GPUs work" in said
    assert {record.status for record in functions.open()["search"].records} == {"stopped"}


@pytest.mark.parametrize("is_broken", [True, False])
def test_an_error_that_a_bug_could_cause_counts_against_a_gpu_only_if_it_fails_a_probe(
    functions, is_broken
):
    suspect, good = unique_ids(2)
    failing(functions, suspect, "CUDA error: unspecified launch failure", trials=2)
    if is_broken:
        (functions.gates / suspect).write_text("CUDA error: unknown error")
    env = starting_with(functions, "cuda", PRETEND_CUDA)
    said = functions.run("--gpu-ids", f"{suspect},{good}", env=env)
    other = ("finished", good) if is_broken else ("error", suspect)
    assert sorted(outcomes(functions)) == sorted([("finished", good), other])
    assert ("ruled out for this run: CUDA error: unknown error" in said) == is_broken


def test_the_trainers_probe_is_a_child_waits_for_a_full_gpu_and_rules_out_a_broken_one(fixed):
    gates = fixed.base / "gates"
    gates.mkdir()
    broken, full = unique_ids(2)
    (gates / broken).write_text("CUDA error: no kernel image is available\nsome advice")
    (gates / full).write_text("CUDA error: out of memory")
    with (fixed.folder / "net.py").open("a") as file:
        file.write(f"\nassert not os.path.exists(f'{gates}/probe-{{os.getpid()}}')\n")
    env = starting_with(fixed, "cuda", PRETEND_CUDA) | {"GATES": str(gates)}
    said = fixed.run(
        "--gpu-ids", f"{broken},{full}", "--set", "defaults.trainer.device=cpu", env=env
    )
    assert f"waits for GPU {full}, which is busy or full (CUDA error: out of memory)" in said
    assert "ruled out for this run: CUDA error: no kernel image is available\n" in said
    assert outcomes(fixed) == [("finished", full)] * 6
    assert not fixed.events("search", AttemptLost)


def test_a_trial_that_lacks_memory_beside_others_gets_a_larger_share_and_fails_only_alone(
    functions,
):
    functions.write("work.py", f"""
        import time, trials

        def needs(trial):
            tries, began = (trial.restore() or 0) + 1, time.time()
            trial.report({{"loss": 1}}, checkpoint=tries)
            time.sleep(0.3)
            trials.note(f"span-{{trial.id}}-{{tries}}", [began, time.time(), [0.25, 0.5, 1][tries - 1]])
            if tries < trial.params["x"]:
                raise RuntimeError("{NO_MEMORY}")
    """)  # fmt: skip
    needs = grid("", [3, 2, 9, 1, 0, -1, -2, -3], retries=0, resources={"gpus": 0.25})
    functions.pipeline(needs | {"function": "work:needs"})
    said = functions.run("--gpu-ids", unique_ids(1)[0], cpus=4)
    found = {r.hps["params.x"]: (r.status, r.attempts) for r in functions.open()["search"].records}
    assert found == {x: ("finished", max(x, 1)) for x in range(-3, 4)} | {9: ("error", 3)}
    assert "will resume: it ran out of memory with 0.5 of a GPU, and now gets a whole GPU" in said
    spans = [json.loads(path.read_text()) for path in functions.gates.glob("span-*")]
    assert max(sum(s for a, b, s in spans if a <= moment < b) for moment, _, _ in spans) == 1


def test_an_import_that_needs_a_gpu_is_checked_on_a_node_if_the_master_has_none(functions):
    functions.write("eager.py", """
        import os
        from trials import quick
        if not os.environ["CUDA_VISIBLE_DEVICES"]:
            raise RuntimeError("No CUDA GPUs are available")
    """)  # fmt: skip
    functions.pipeline(train("", resources={"gpus": 1}) | {"function": "eager:quick"})
    assert 'importing "eager" failed' in functions.run(status=2)
    master = functions.start_master()
    functions.start_worker("--gpu-ids", unique_ids(1)[0]).ends()
    assert "needs a GPU to be imported (No CUDA GPUs are available)" in master.ends()
    assert len(functions.events("fit", AttemptStarted)) == 1
