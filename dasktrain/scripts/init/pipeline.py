"""The pipeline that `init` writes for a script. What cannot be guessed is left as a comment."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from dasktrain.scripts.init.facts import ScriptFacts

_SHOWN_OPTIONS = 40


def pipeline_text(script: Path, facts: ScriptFacts) -> str:
    lines = [
        "steps:",
        "  - name: sweep",
        "    type: search",
        "    command:",
        *(f"      {line}" for line in _command(script, facts)),
        *(f"    {line}" for line in _space(facts)),
        *(f"    {line}" for line in _objectives(facts)),
        "    trials: 8",
        "    sampler: auto",
        "    pruner: auto  # stops poor trials early, if the script reports its score now and then",
    ]
    return "\n".join(lines) + "\n"


def _named(names: Iterable[str], pattern: str) -> str | None:
    return next((name for name in names if re.fullmatch(rf"(.*\.)?({pattern})", name)), None)


def _argument(name: str, value: str, facts: ScriptFacts) -> str:
    return f"{name}={value}" if facts.uses_hydra else f"--{name}={value}"


def _command(script: Path, facts: ScriptFacts) -> Iterator[str]:
    interpreter = {".py": "torchrun" if facts.needs_ranks else "python", ".sh": "bash"}
    start = interpreter.get(script.suffix)
    line = shlex.join([start, str(script)] if start else [f"./{script}"])
    if seed := _named(facts.options, "seed"):
        line += f" {_argument(seed, '{seed}', facts)}"
    note = f"  # add what the script requires: {' '.join(facts.required)}" if facts.required else ""
    yield f"run: {json.dumps(line, ensure_ascii=False)}{note}"
    if facts.uses_hydra:
        yield "args: hydra"
    elif facts.takes_only_wandb_config:
        yield "args: wandb"
    if not facts.score_has_sign:
        yield f"patterns: {{{facts.objective}: '{facts.score} +(\\S+)'}}"
    resume = '"--resume={checkpoint}"  # the script shows no such option; look for its own'
    if option := _named(facts.options, "resume.*|ckpt[_-]path|checkpoint|restore.*"):
        resume = json.dumps(_argument(option, "{checkpoint}", facts))
    elif switch := _named(facts.switches, "resume"):
        resume = f"--{switch}"
    yield "# To resume after a kill and to keep the model, name the files that the script saves:"
    if facts.saved_files:
        yield f"# (the script mentions {', '.join(facts.saved_files)}; add the folder, if any)"
    checkpoint = _named(facts.saved_files, r".*(last|ckpt|checkpoint).*")
    model = _named(facts.saved_files, r".*(best|model|final).*")
    yield f"# checkpoint: {checkpoint or model or 'last.pt'}"
    yield from (f"# resume: {resume}", f"# model: {model or checkpoint or 'best.pt'}")


def _space(facts: ScriptFacts) -> Iterator[str]:
    options = facts.wandb_defaults if facts.takes_only_wandb_config else facts.options
    rate = _named(options, "lr|learning[_-]rate")
    default = options.get(rate or "")
    middle = default if isinstance(default, int | float) and default > 0 else 1e-3
    yield "space:"
    note = "" if rate else "  # the script shows no such option, so name one that it has"
    yield f"  params.{rate or 'lr'}: {{loguniform: [{middle / 10:.3g}, {middle * 10:.3g}]}}{note}"
    used = (rate, _named(facts.options, "seed"))
    others = {name: value for name, value in options.items() if name not in used}
    others |= dict.fromkeys(facts.switches, False)
    if others:
        yield "# params:  # its other options, to fix here or to search above"
    for name, value in list(others.items())[:_SHOWN_OPTIONS]:
        yield f"#   {' '.join(name.split())}: {json.dumps(value, default=str)}"


def _objectives(facts: ScriptFacts) -> Iterator[str]:
    is_plain = re.fullmatch(r"\w[\w./-]*", facts.objective)
    name = facts.objective if is_plain else json.dumps(facts.objective, ensure_ascii=False)
    line = f"objectives: {{{name}: {facts.direction}}}"
    if facts.scores_only_test:
        yield "# The script shows a test score and no validation score. A search on test rows makes"
        yield "# the winner's score too good. Print a validation score and name it, or choose:"
        yield f"# {line}"
    elif facts.score is None:
        yield f'{line}  # name the score that the script prints, as in "{facts.objective}: 0.41"'
    else:
        verb = "log" if facts.is_logged else "print"
        yield f"{line}  # the script seems to {verb} {json.dumps(facts.score, ensure_ascii=False)}"
