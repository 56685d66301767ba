"""Short ways to write steps that run the functions of `sample_projects/functions/trials.py`."""


def train(function, name="fit", **keys):
    return {"name": name, "type": "train", "function": f"trials:{function}", **keys}


def search(function, name="search", **keys):
    defaults = {"objectives": {"loss": "min"}, "space": {"params.x": {"uniform": [0, 1]}}}
    return train(function, name, **{"type": "search", **defaults, **keys})


def grid(function, values, **keys):
    return search(function, sampler="grid", space={"params.x": {"choice": values}}, **keys)


def open_gates(project, *names):
    for name in names:
        (project.gates / name).touch()
