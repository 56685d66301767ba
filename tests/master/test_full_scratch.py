from tests.machines import small_disk
from tests.steps import grid

HOG = """
    import os, pathlib, time

    gates = pathlib.Path(os.environ["GATES"])

    def wait_for(name):
        while not (gates / name).exists():
            time.sleep(0.02)

    def f(trial):
        if trial.params["x"] == "hog":
            wait_for("neighbour")
            try:
                (trial.folder / "out").write_bytes(bytes(30 * 2**20))
            finally:
                (gates / "full").touch()
                wait_for("tried")
        if trial.params["x"] == "neighbour":
            (gates / "neighbour").touch()
            wait_for("full")
        try:
            (trial.folder / "out").write_bytes(bytes(2**20))
        finally:
            if trial.params["x"] == "neighbour":
                (gates / "tried").touch()
        return {"loss": 1}
"""


def test_only_the_trial_that_fills_the_scratch_is_an_error(functions):
    functions.write("hog.py", HOG)
    functions.pipeline(grid("", ["hog", "neighbour", "later"], retries=0) | {"function": "hog:f"})
    functions.run(cpus=2, prefix=small_disk(functions.base / "tmp", "20m"))
    records = {each.desc["params"]["x"]: each for each in functions.open()["search"].records}
    statuses = {name: record.status for name, record in records.items()}
    assert statuses == {"hog": "error", "neighbour": "finished", "later": "finished"}
    assert "--scratch" in records["hog"].message
