"""A cluster of stock `dask scheduler` and `dask worker` processes, as a user would have it."""

import json
import sys

from tests.harness import wait_until

DASK = [sys.executable, "-P", "-m", "dask"]
NO_WEB = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
WITHOUT_DASKTRAIN = "import sys; sys.modules['dasktrain'] = None"
LOOK = """
import json, os, sys
import dask, distributed, psutil

def of_scheduler(dask_scheduler):
    s = dask_scheduler
    return [sorted(s.plugins), sorted(s.worker_plugins), sorted(s.handlers), repr(dask.config.config)]

def of_worker(dask_worker):
    files = [name for _, folders, names in os.walk(dask_worker.local_directory) for name in folders + names]
    children = [child.cmdline() for child in psutil.Process().children(recursive=True)]
    loaded = [name for name in ("torch", "trials", "net") if name in sys.modules]
    return [sorted(dask_worker.plugins), files, children, loaded], [repr(dask.config.config), dict(os.environ)]

with distributed.Client(scheduler_file=sys.argv[1]) as client:
    seen = {"scheduler": client.run_on_scheduler(of_scheduler), "workers": client.run(of_worker)}
    seen["tasks"] = client.run_on_scheduler(lambda dask_scheduler: sum("dasktrain" in str(key) for key in dask_scheduler.tasks))
    seen["sum"] = client.submit(sum, [1, 2], pure=False).result()
print("\\n" + json.dumps(seen))
"""


def starting_with(project, name, code):
    """The environment in which every Python runs `code` first."""
    folder = project.base / f"site-{name}"
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(folder)}


class StockCluster:
    """A Dask cluster whose scheduler cannot import dasktrain. `prefix` puts it on another host."""

    def __init__(self, project, host="127.0.0.1", prefix=(), flags=()):
        self._project, self._host, self._prefix, self._flags = project, host, prefix, flags
        self.file = project.base / "scheduler.json"
        self.start_scheduler()

    def start_scheduler(self):
        self.file.unlink(missing_ok=True)
        where = ("--host", self._host, "--port", 0, "--scheduler-file", self.file)
        argv = [*self._prefix, *DASK, "scheduler", *where, *NO_WEB, *self._flags]
        env = starting_with(self._project, "bare", WITHOUT_DASKTRAIN)
        self.scheduler = self._project.spawn(argv, env=env)
        self.scheduler.until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def start_worker(self, *arguments, threads=1, prefix=(), env=None):
        """Start a worker, under a Nanny unless `arguments` say otherwise."""
        sizes = ("--nthreads", threads, "--memory-limit", 0)
        argv = [*prefix, *DASK, "worker", self.address, *sizes, *NO_WEB, *self._flags, *arguments]
        return self._project.spawn(argv, env=env)

    def start_workers(self, *environments, **options):
        workers = [self.start_worker(env=env, **options) for env in environments]
        for worker in workers:
            worker.until_it_says("Registered to")
        return workers

    def start_master(self, *arguments, out=None, **options):
        project = self._project
        where = ("--out", out or project.out, "--scheduler", self.file)
        return project.start("master", project.file, *where, *arguments, **options)

    def look(self):
        """The cluster state that a run could leak into, and the result of an unrelated task."""
        said = self._project.spawn([*self._prefix, sys.executable, "-c", LOOK, self.file]).ends()
        return json.loads(said.splitlines()[-1])

    def until_it_looks_like(self, before):
        seen = {}
        try:
            wait_until(lambda: seen.update(self.look()) or seen == before, seconds=30)
        finally:
            assert seen == before
