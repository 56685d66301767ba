"""An export's README: the model's scores, the command that made it, and how to load it."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dasktrain.core.state.trial_state import TrialState
from dasktrain.spec.work import CommandWork
from dasktrain.views.records import Describer, environment_of
from dasktrain.views.repeats import ancestors, leading

_SHAPING_KEYS = ("transform", "target_transform", "loader", "predict", "loss", "metrics")


@dataclass(frozen=True)
class Exported:
    describer: Describer
    step: str
    trial: TrialState
    model: str
    """The name of the model's file or folder."""
    settings: dict[str, Any] | None
    """The `load.json` of a trainer's model."""
    has_pickled_code: bool

    @property
    def lineage(self) -> list[tuple[str, TrialState]]:
        """The trial that trained the model, and then those that scored it."""
        run, found = self.describer.run, [(self.step, self.trial)]
        for parent in ancestors(run, self.step, self.trial):
            if run.inputs.plans[found[0][0]].step.type != "evaluate":
                break
            found.insert(0, parent)
        return found


def readme(exported: Exported) -> str:
    run, trial = exported.describer.run, exported.trial
    python = (environment_of(trial) or {}).get("python", "3")
    parts = [
        f"# {_code(run.inputs.pipeline.name)}, {_code(exported.step)} #{trial.number}",
        "## Scores",
        *_scores(exported),
        "## Load it",
        f"The model was made with Python {python}. In this folder:",
        _block("sh", "pip install -r requirements.txt"),
        *(_trainers(exported, exported.settings) if exported.settings else _others(exported)),
        "## What made it",
        *_origin(exported),
        "`record.json` has the trial's settings and the versions of all its libraries, `code/` its "
        "code, and `pipeline.yaml` the whole experiment. The data is not included.",
    ]
    return "\n\n".join(parts)


def _code(text: str) -> str:
    return f"`` {text} ``" if "`" in text else f"`{text}`"


def _block(language: str, *lines: str) -> str:
    return "\n".join([f"```{language}", *lines, "```"])


def _scores(exported: Exported) -> Iterator[str]:
    run = exported.describer.run
    for step, trial in exported.lineage:
        plan = run.inputs.plans[step]
        yield f"In {_code(step)}" + (f", as a mean over {trial.subtrials}:" if trial.parts else ":")
        yield _block("text", *(f"{name}: {value!r}" for name, value in trial.performance.items()))
        if plan.step.type == "search" and (rivals := exported.describer.scored_trials(step)) > 1:
            yield f"That was the pick of {rivals:,} trials, so it is optimistic."
        for setting in leading(run, step):
            if trial in setting.trials and len(setting.trials) > 1 and plan.objectives:
                means = setting.text(setting.headline(plan.objectives))
                yield f"Over its seeds, this setting has {_code(means)}."


def _trainers(exported: Exported, settings: dict[str, Any]) -> Iterator[str]:
    data, held_out = settings["data"], settings["held_out"]
    split = "test" if "test" in held_out and len(exported.lineage) > 1 else "val"
    lines = ["import torch", "import load", "", "model = load.load_model()"]
    if settings["missing"] is None:
        lines += ["splits = load.load_data()  # as the data function returns them"]
        yield _block("python", *lines)
        yield "Run that where the data function finds its files, with this folder on `PYTHONPATH`."
        if held_out:
            yield 'The `val` scores are on the rows `load.HELD_OUT["val"]` of `splits["train"]`.'
    else:
        yield _block("python", *lines, *_builtin_example(settings, split))
        yield (
            "The data is not included, so run that beside it, with this folder on `PYTHONPATH`. "
            "A classifier gives logits, which `load.CLASSES` names. `load.HELD_OUT` has the rows "
            "of each split that was drawn from the data."
            + (" Numbers must be plain, as in `1234.5`." if data == "csv" else "")
        )
    if len(settings["members"]) > 1:
        yield "`load_model` averages several models, which `load.load_models()` gives one by one."
    trainer = exported.trial.plan.desc.get("trainer", {})
    if shaping := {key: trainer[key] for key in _SHAPING_KEYS if trainer.get(key)}:
        yield "The scores were computed with these settings, which `load.py` does not apply:"
        yield _block("json", json.dumps(shaping, indent=2))
    if exported.has_pickled_code:
        yield (
            "Classes and functions from a notebook or the pipeline's script are not in `code/`. "
            "Define the model's class, and pass it to `load_model`."
        )


def _builtin_example(settings: dict[str, Any], split: str) -> Iterator[str]:
    data, arguments = settings["data"], settings["data_arguments"]
    held_out = settings["held_out"].get(split)
    path, chosen = arguments["path"], f"load.HELD_OUT[{split!r}]"
    if not held_out:
        examples = {"csv": "[{'column': 1.5}]", "text": "['a text']", "images": "['image.png']"}
        yield f"rows = {examples[data]}  # your own"
    elif isinstance(held_out[0], str):
        yield "from pathlib import Path"
        file = f"Path({path!r}, name)" + (".read_text()" if data == "text" else "")
        yield f"rows = [{file} for name in {chosen}]"
    else:
        yield "import pandas"
        yield f"table = pandas.{_reading(settings)}.to_dict('records')"
        column = {"csv": None, "text": arguments.get("text"), "images": "file"}[data]
        yield f"rows = [table[row]{f'[{column!r}]' if column else ''} for row in {chosen}]"
    yield "with torch.no_grad():"
    yield "    outputs = model(load.prepare(rows))"


def _reading(settings: dict[str, Any]) -> str:
    """The call of pandas that reads the data's table, with a text file's cells left as text."""
    arguments = settings["data_arguments"]
    if ".parquet" in (path := arguments["path"]):
        return f"read_parquet({path!r})"
    options = {"sep": arguments["sep"], "engine": "python", "keep_default_na": False}
    options["encoding"] = arguments["encoding"] or "utf-8-sig"
    if isinstance(arguments["header"], list):
        options["names"] = arguments["header"]
    elif numbered := settings["members"][0]["about"]["preprocessing"].get("header"):
        options["names"] = numbered
    return f"read_csv({path!r}, dtype=str, {', '.join(f'{k}={v!r}' for k, v in options.items())})"


def _others(exported: Exported) -> Iterator[str]:
    (_, trained), *scored = exported.lineage
    model = exported.model
    if trained.parts:
        yield f"`{model}/` has a folder with the saved model of each of {trained.subtrials}."
    elif model.endswith((".pt", ".pth")):
        yield _block(
            "python", "import torch", "", f"saved = torch.load({model!r}, map_location='cpu')"
        )
    if isinstance(trained.work, CommandWork):
        yield f"`{model}` is what the script saved as {_code(trained.work.paths['model'])}."
    else:
        function = _code(trained.plan.desc["function"])
        yield f"`{model}` is what {function} saved: of a module, its `state_dict`. "
        yield "Build the model as that function does in `code/`, with these `trial.params`:"
        yield _block("json", json.dumps(trained.plan.desc.get("params", {}), indent=2))
    for step, trial in scored:
        if isinstance(trial.work, CommandWork) and not trial.parts:
            yield f"This gives the scores of {_code(step)}:"
            yield _command(exported, trial.work, f"../{model}")


def _command(exported: Exported, work: CommandWork, parent_model: str) -> str:
    words = work.command_line(folder=".", parent_model=parent_model, checkpoint=None)
    env = exported.describer.run.inputs.pipeline.env
    variables = [f"{name}={shlex.quote(value)}" for name, value in env.items()]
    return _block("sh", f"(cd code && {' '.join([*variables, shlex.join(words)])})")


def _origin(exported: Exported) -> Iterator[str]:
    step, trial = exported.lineage[0]
    work, run = trial.trainings[0].work, exported.describer.run
    seeds = f"the seed {trial.plan.desc['seed']}, and the data seed {trial.plan.desc['data_seed']}"
    inputs = run.inputs_of(trial) or run.inputs
    commit = (
        f" The project was at the commit {inputs.stored.commit}." if inputs.stored.commit else ""
    )
    yield f"The model is trial {trial.number} of the step {_code(step)}, with {seeds}.{commit}"
    if trial.plan.hps:
        yield _block("json", json.dumps(trial.plan.hps, indent=2))
    if isinstance(work, CommandWork):
        yield _command(exported, work, "PARENT_MODEL")
        if work.config or work.keys.get("args") == "wandb":
            yield f"The script got these params through {_code(work.config or 'wandb.config')}:"
            yield _block("json", json.dumps(work.desc.get("params", {}), indent=2))
    yield "With dasktrain and the data, the whole experiment is:"
    yield _block("sh", "cp pipeline.yaml code/ && dasktrain run code/pipeline.yaml")
