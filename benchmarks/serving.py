"""What `dasktrain serve` costs while a page follows a large search that keeps growing."""

import json
import random
import re
import time
import urllib.request

import psutil

from benchmarks.bench import Setup, Unmeasurable, fresh_project
from benchmarks.scale import Figures
from dasktrain.store.lock import RunLock
from tests.story import StoredStory, add_random_trial, large_search

_POLL_SECONDS, _TRIALS_PER_POLL = 0.5, 2


def serving(setup: Setup) -> str:
    trials, seconds = (50, 2) if setup.quick else (10_000, 120)
    figures = Figures(f"serving {trials:,} trials, and four more each second", "{:,.1f}")
    for _ in range(setup.runs):
        for name, value in _measured(trials, seconds).items():
            figures.add(name, value)
    return figures.table()


def _measured(trials: int, seconds: float) -> dict[str, float]:
    with fresh_project() as project:
        story, chance = large_search(project.out, trials, StoredStory), random.Random(1)
        lock = RunLock(story.folder)  # so that the run counts as live
        server = project.start("serve", project.out, "--port", 0)
        server.until_it_says("ssh")
        address = re.findall(r"http://\S+", server.output)[0].replace("/?", "/run?name=.&")

        def ask(cursor: object) -> tuple[int, dict]:
            with urllib.request.urlopen(address, json.dumps({"cursor": cursor}).encode()) as answer:
                return len(body := answer.read()), json.loads(body)

        began = time.monotonic()
        with urllib.request.urlopen(address) as answer:
            page = answer.read()
        (data,) = re.findall(rb'id="contents">(.*?)</script>', page)
        whole_bytes, update = len(data), json.loads(data)
        opening = time.monotonic() - began
        process, sizes, waits = psutil.Process(server.pid), [], []
        began, cpu = time.monotonic(), sum(process.cpu_times()[:2])
        while time.monotonic() < began + seconds:
            for _ in range(_TRIALS_PER_POLL):
                add_random_trial(story, chance)
            asked = time.monotonic()
            size, update = ask(update["cursor"])
            waits.append(time.monotonic() - asked)
            if len(update["steps"][0]["trials"]["rows"]) != _TRIALS_PER_POLL:
                raise Unmeasurable("an update held other trials than the new ones")
            sizes.append(size)
            time.sleep(_POLL_SECONDS)
        share = (sum(process.cpu_times()[:2]) - cpu) / (time.monotonic() - began)
        with open(f"/proc/{server.pid}/status") as status:
            peak = int(re.findall(r"VmHWM:\s*(\d+)", status.read())[0]) * 1024
        lock.release()
    return {
        "starting, and giving the page, s": opening,
        "the whole run, kB": whole_bytes / 1e3,
        "an update, on average, kB": sum(sizes) / len(sizes) / 1e3,
        "the slowest update, s": max(waits),
        "the server's CPU after opening, % of a core": 100 * share,
        "the server's peak memory, MB": peak / 1e6,
    }
