"""Short ways to write steps that run `sample_projects/lab/work.py`."""

STEPS = 1500
TRAINER = {"epochs": 3, "batch_size": 1, "loss": "mse", "optimizer": {"type": "adam", "lr": 0.01}}
TRAINER |= {"device": "cpu", "callbacks": ["work:NoteSteps"]}


def step(name, **keys):
    work = {} if keys.keys() & {"model", "command"} else {"function": f"work:{name}"}
    return {"name": name, "type": "train", "from": None, "after": [], "retries": 0, **work, **keys}


def trainer(name="trainer", **keys):
    return step(name, model="work:model", data="work:data", trainer=TRAINER, seed=1, **keys)


def stubborn(name, repeats=1):
    return step(name, function="work:stubborn", params={"name": name}, repeats=repeats)
