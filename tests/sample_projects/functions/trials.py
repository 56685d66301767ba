"""Trial functions that misbehave on request. They talk to tests through files in $GATES."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

MASK_AT_IMPORT = os.environ.get("CUDA_VISIBLE_DEVICES")
PID_AT_IMPORT = os.getpid()
GATES = Path(os.environ["GATES"])
STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"


def wait_for(name):
    while not (GATES / name).exists():
        time.sleep(0.01)


def note(name, value=""):
    (GATES / f".{os.getpid()}").write_text(json.dumps(value))
    (GATES / f".{os.getpid()}").replace(GATES / name)


def start_children():
    """One in the trial's process group, and one that leaves it."""
    command = [sys.executable, "-c", STUBBORN]
    return [subprocess.Popen(command, start_new_session=leaves).pid for leaves in (False, True)]


def quick(trial):
    return {"loss": trial.params.get("x", 0)}


def counting(trial):
    """Its result depends on every epoch being run once, in order, from a true checkpoint."""
    state = trial.restore() or {"epoch": 0, "sum": trial.params.get("x", 0)}
    journal = trial.folder / "epochs.txt"
    while state["epoch"] < trial.params.get("epochs", 4):
        epoch = state["epoch"] + 1
        if trial.params.get("gated"):
            note(f"at-{trial.id}-{epoch}", os.getpid())
            wait_for(f"go-{epoch}")
        time.sleep(random.SystemRandom().random() * float(os.environ.get("JITTER", 0)))
        noise = random.Random(f"{trial.seed} {epoch}").random()
        state = {"epoch": epoch, "sum": state["sum"] * 0.9 + 0.01 * noise}
        with journal.open("a") as file:
            print(epoch, file=file)
        print("epoch", epoch)
        trial.report({"loss": state["sum"]}, checkpoint=state)
    trial.save_model(journal)


def reads_parent(trial):
    epochs = trial.parent.load_model().read_text().split()
    assert (trial.parent.folder / "epochs.txt").read_text().split() == epochs
    return {"loss": trial.parent.performance["loss"], "epochs": len(epochs)}


def misbehaves(trial):
    how = trial.params["x"]
    if how == "raises":
        note("children", start_children())
        raise ValueError("no such luck")
    if how == "segfaults":
        trial.report({"loss": -100})
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "exits":
        os._exit(3)
    if how == "hangs":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note("children", start_children())
        wait_for("stop hanging")
    if how == "dies once" and trial.restore() is None:
        trial.report({"loss": 9}, checkpoint="saved")
        trial.report({"loss": 8})
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "is pruned":
        note("children", start_children())
        try:
            trial.report({"loss": 100})
        except Exception:
            note("caught")
    if how == "says text":
        return {"loss": "low"}
    earlier = json.loads((GATES / "children").read_text()) if (GATES / "children").exists() else []
    trial.report({"loss": 1, "left": sum(Path(f"/proc/{pid}").exists() for pid in earlier)})
    return None


def looks_around(trial):
    """Waits until `together` trials are running, and notes what it was given, and when."""
    start = time.time()
    note(f"{trial.params['step']}-{trial.id}{trial.params.get('run', '')}")
    while len(list(GATES.glob(f"{trial.params['step']}-*"))) < trial.params.get("together", 1):
        time.sleep(0.01)
    seen = {
        "mask": os.environ["CUDA_VISIBLE_DEVICES"],
        "mask_at_import": MASK_AT_IMPORT,
        "device": trial.device,
        "threads": os.environ.get("OMP_NUM_THREADS"),
        "pid": PID_AT_IMPORT,
        "torch": "torch" in sys.modules,
        "start": start,
        "end": time.time(),
    }
    (trial.folder / "seen.json").write_text(json.dumps(seen))
    return {"loss": 0}


def reads_data(trial):
    if trial.params.get("gated"):
        note("reading")
        wait_for("go")
    beside = Path(__file__).parent / "data" / "x.csv"
    assert beside.read_text() == Path("data/x.csv").read_text()
    return {"loss": float(beside.read_text())}


def draws(trial):
    import numpy

    return {"loss": random.random(), "numpy": numpy.random.rand()}


def large(trial):
    """Its checkpoint is a file of `megabytes` in its folder."""
    import zlib

    path, total = trial.folder / "large.bin", 0
    if trial.restore() is None:
        block = os.urandom(2**20)
        with path.open("wb") as file:
            for number in range(trial.params["megabytes"]):
                file.write(part := number.to_bytes(4) + block[4:])
                total = zlib.crc32(part, total)
        note("uploading")
        trial.report({"loss": 1}, checkpoint=total)
        note("saved")
        wait_for("go")
    total = 0
    with path.open("rb") as file:
        while part := file.read(2**20):
            total = zlib.crc32(part, total)
    path.unlink()
    return {"loss": 0, "intact": total == trial.restore()}


def many_files(trial):
    """A checkpoint of many batches, while a thread keeps renaming a file among them."""
    import threading

    def churn():
        while not done.is_set():
            (trial.folder / "a.tmp").write_text("new")
            (trial.folder / "a.tmp").replace(trial.folder / "a.txt")

    for number in range(0 if (GATES / "uploading").exists() else 9000):
        (trial.folder / f"{number}.txt").write_text("x")
    note("uploading")
    done = threading.Event()
    (thread := threading.Thread(target=churn)).start()
    for _ in range(30):
        trial.report({"loss": 1}, checkpoint=1)
    done.set()
    thread.join()
