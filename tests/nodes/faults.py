"""The fixed pipeline on a master and two workers, while one thing after another breaks."""

import contextlib
import itertools
import random
import secrets
import shutil
import signal
import time

from dasktrain.core.state import events
from tests.harness import wait_until
from tests.nodes.tunnel import Tunnel

KINDS = ("kill_master", "kill_worker", "kill_runner", "freeze_worker", "cut_upload", "end_worker")


def run_with_faults(project, count, seed, arguments=(), tell=lambda kind: None):
    """Each kind comes equally often, in a seeded order. Returns when the run has finished."""
    chance = random.Random(seed)
    kinds = list(itertools.islice(itertools.cycle(KINDS), count))
    chance.shuffle(kinds)
    with contextlib.closing(Tunnel(project.out / "join.json")) as tunnel:
        cluster = _Cluster(project, tunnel, arguments)
        for kind in kinds:
            cluster.progress()
            time.sleep(chance.random() * 0.05)  # not to wait: it varies where the fault lands
            getattr(cluster, kind)(chance.randrange(2))
            tell(kind)
        cluster.finish()


class _Cluster:
    """Trials need a ticket for each epoch, so the run cannot end before the faults do."""

    def __init__(self, project, tunnel, arguments):
        self._project, self._tunnel, self._arguments = project, tunnel, arguments
        self._tickets = project.base / "tickets"
        self._tickets.mkdir()
        project.env["FIXED_TICKETS"] = str(self._tickets)
        self._master = project.start_master(*arguments)
        self._workers = [self._worker(), self._worker()]

    def _worker(self):
        return self._project.start_worker("--address", self._tunnel.address)

    def _count(self, kind):
        return sum(len(self._project.events(step, kind)) for step in ("search", "train", "test"))

    def _ticket(self):
        ticket = self._tickets / secrets.token_hex(4)
        ticket.touch()
        self._master.until(lambda: not ticket.exists(), "a trial took a ticket")

    def _feed_until(self, condition):
        while not condition():
            self._ticket()
            with contextlib.suppress(AssertionError):  # a lost attempt may have taken it
                wait_until(condition, seconds=3)

    def progress(self):
        before = self._count(events.CheckpointSaved)
        self._feed_until(lambda: self._count(events.CheckpointSaved) > before)
        self._ticket()

    def _busy(self, which):
        """That worker, or the other if only the other has a trial."""
        pair = (which, 1 - which)
        return wait_until(lambda: [i for i in pair if self._workers[i].runners()], "a runner")[0]

    def kill_master(self, _):
        self._master.kill()
        self._master = self._project.start_master(*self._arguments, listen=None)

    def kill_worker(self, which):
        self._workers[which := self._busy(which)].kill()
        self._workers[which] = self._worker()

    def end_worker(self, which):
        self._workers[which := self._busy(which)].signal(signal.SIGTERM)
        self._workers[which].ends(143)
        self._workers[which] = self._worker()

    def kill_runner(self, which):
        wait_until(self._workers[self._busy(which)].runners)[0].kill()

    def freeze_worker(self, which):
        worker, before = self._workers[self._busy(which)], self._master.output.count("silent for")
        worker.signal(signal.SIGSTOP)
        self._master.until(lambda: self._master.output.count("silent for") > before, "the loss")
        worker.signal(signal.SIGCONT)

    def cut_upload(self, _):
        self._tunnel.cut_next_upload = True
        self._feed_until(lambda: not self._tunnel.cut_next_upload)

    def finish(self):
        def joined(worker):
            return " joined " in (worker.output.splitlines() or [""])[-1]

        self._master.until(lambda: all(map(joined, self._workers)), "both workers were back")
        shutil.rmtree(self._tickets.rename(self._tickets.with_name("spent")))
        for process in (self._master, *self._workers):
            process.ends()
