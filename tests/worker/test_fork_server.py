import asyncio
import contextlib
import os

from dasktrain.project.code import ProjectCode
from dasktrain.protocol.runner_messages import Probe, RunnerSetup
from dasktrain.protocol.wire import Preload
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
        process = runners.start_spawner(1, Preload.NOTHING, setup.variables).process
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        # A large process closes its sockets a while before it can be reaped.
        monkeypatch.setattr(process, "poll", lambda: None)
        assert asyncio.run(probe(runners)) is None
