"""Writes training scripts with a seeded mix of habits. Each model file holds its true score."""

import random
import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class Habits:
    order: tuple[str, ...]
    gaps: tuple[float, ...]
    epochs: int
    first_epoch: int | None
    """`None` if the script prints no epoch."""
    validations: int
    form: str
    model: str
    resume: str
    logs: bool
    optimizer: bool
    score: str
    losses: tuple[float, ...]
    """By how many stretches the weights have been trained, less the trial's `x`."""

    @property
    def command(self):
        suffix = {"folder": "", "numbered": "-*.json"}.get(self.form, ".json")
        model = "last" if self.model == "checkpoint" else "best"
        paths = {"checkpoint": f"last{suffix}", "model": f"{model}{suffix}"}
        return {"resume": "--resume={checkpoint}", **paths}

    @property
    def curve(self):
        return list(self.losses[: self.epochs * self.validations])

    @property
    def kept(self):
        """The number of the report that an undisturbed run keeps, or `None` if it has to refuse."""
        curve = self.curve
        saved = range(len(curve))
        if self.model == "checkpoint":
            saved = saved[self.validations - 1 :: self.validations]
        best = min(saved, key=curve.__getitem__) + 1
        if self.model == "end" and self.score == "best" and best < len(curve):
            return None
        return best if self.model == "improvements" or self.score == "best" else len(curve)


def draw(seed, **fixed):
    dice = random.Random(seed)
    while True:
        order = tuple(dice.sample(["validate", "report", "last", "best"], 4))
        if order.index("validate") < min(order.index("report"), order.index("best")):
            break
    trend = dice.choice([0, 0, 1])
    drawn = {
        "order": order,
        "gaps": tuple(dice.choice([0, 0, 0.02, 0.15]) for _ in range(5)),
        "epochs": dice.randint(3, 6),
        "first_epoch": dice.choice([0, 1, None]),
        "validations": dice.choice([1, 1, 1, 2, 3]),
        "form": dice.choice(["in place", "rename", "folder", "numbered"]),
        "model": dice.choice(["improvements", "improvements", "each", "end", "checkpoint"]),
        "resume": dice.choice(["whole", "whole", "weights", "forgetful"]),
        "logs": dice.random() < 0.3,
        "optimizer": dice.random() < 0.5,
        "score": dice.choice(["saved", "saved", "best"]),
        "losses": tuple(v / 1000 + trend * (60 - n) / 8 for n, v in enumerate(dice.sample(range(1, 999), 60))),
    }  # fmt: skip
    return Habits(**drawn | fixed)


_SAVES = {
    "in place": 'write(f"{name}.json")',
    "rename": 'write("new.tmp"); os.replace("new.tmp", f"{name}.json")',
    "folder": 'os.makedirs(name, exist_ok=True); write(f"{name}/weights.json"); wait(0.05); write(f"{name}/other.json")',
    "numbered": """write(f"{name}-{state['trained']}.json")""",
}  # fmt: skip
_FORGETS = {"whole": "", "weights": "epoch=0, best=1e9", "forgetful": "best=1e9"}


def source(habits):
    """The module `world` has `wait`, at which the script may be killed, and its libraries."""
    epoch = "" if habits.first_epoch is None else f"epoch {{epoch + {habits.first_epoch}}} "
    actions = {
        "validate": 'is_best = loss() < state["best"]; state["best"] = min(state["best"], loss())',
        "report": 'writer.add_scalar("val_loss", loss(), epoch * 10 + part)' if habits.logs else f'print(f"{epoch}val_loss: {{loss()}}")',
        "last": f'if part == {habits.validations - 1}: state["epoch"] = epoch + 1; save("last")',
        "best": {"improvements": 'if is_best: save("best")', "each": 'save("best")'}.get(habits.model, "pass"),
    }  # fmt: skip
    steps = zip(habits.order, habits.gaps[1:], strict=True)
    body = "\n".join(f"{actions[name]}\nwait({gap})" for name, gap in steps)
    return textwrap.dedent(f"""
        import json, os, sys
        from world import make_optimizer, make_writer, wait

        given = dict(word[2:].split("=") for word in sys.argv[1:])
        state = {{"trained": 0, "epoch": 0, "best": 1e9}}

        def loss():
            return float(given["x"]) + {habits.losses}[state["trained"] - 1]

        def write(path):
            text = json.dumps(state | {{"val_loss": loss()}}).ljust(100)
            with open(path, "w") as file:
                file.write(text[:9]); file.flush(); wait(0); file.write(text[9:])

        def save(name):
            {_SAVES[habits.form]}

        if path := given.get("resume"):
            parts = [f"{{path}}/weights.json", f"{{path}}/other.json"] if os.path.isdir(path) else [path]
            state, *others = (json.load(open(part)) for part in parts)
            assert all(other == state for other in others), "the checkpoint is torn"
            state.update({_FORGETS[habits.resume]})
        optimizer = {"make_optimizer()" if habits.optimizer else None}
        writer = {"make_writer()" if habits.logs else None}
        for epoch in range(state["epoch"], {habits.epochs}):
            for part in range({habits.validations}):
                optimizer and optimizer.step()
                state["trained"] += 1
                wait({habits.gaps[0]})
        BODY
        {'save("best")' if habits.model == "end" else ""}
    """).replace("BODY", textwrap.indent(body, " " * 8))
