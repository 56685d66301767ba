import asyncio
import contextlib
import os
import re

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import Probe, RunnerSetup
from dasktrain.protocol.slot_messages import Preload
from dasktrain.worker.runners import Runners
from dasktrain.worker.scratch import Scratch


def test_a_killed_fork_server_is_replaced_before_it_can_be_reaped(tmp_path, monkeypatch):
    setup = RunnerSetup(ProjectCode(tmp_path, tmp_path), 1, (), None)

    async def probe(runners):
        runner = await runners.start(setup, preload=Preload.NOTHING)
        try:
            return await runner.ask(Probe(()))
        finally:
            await runner.close()

    with contextlib.closing(Runners(Scratch(tmp_path))) as runners:
        process = runners.start_fork_server(1, Preload.NOTHING, setup.variables).process
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        # A large process closes its sockets a while before it can be reaped.
        monkeypatch.setattr(process, "poll", lambda: None)
        assert asyncio.run(probe(runners)) is None


def test_a_nodes_hip_mask_does_not_beat_the_trials(tmp_path):
    (tmp_path / "m.py").write_text("import os\nraise KeyError(os.environ['HIP_VISIBLE_DEVICES'])\n")

    async def mask_with(runners, *gpus):
        setup = RunnerSetup(ProjectCode(tmp_path, tmp_path), 1, gpus, None)
        runner = await runners.start(setup, preload=Preload.NOTHING)
        try:
            problem = await runner.ask(Probe(({"function": "m:f"},)))
        finally:
            await runner.close()
        return re.findall(r"KeyError: '(.*)'", problem)[0]

    environment = {**os.environ, "HIP_VISIBLE_DEVICES": "2,3"}
    with contextlib.closing(Runners(Scratch(tmp_path), environment)) as runners:
        assert [asyncio.run(mask_with(runners, *gpus)) for gpus in (["3"], [])] == ["3", "-1"]
