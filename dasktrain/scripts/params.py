"""Passing params to a command by config file or W&B, and confirming that all params arrived."""

from __future__ import annotations

import functools
import json
import os
import re
import stat
from pathlib import Path

from dasktrain.errors import SettingError, TrialError
from dasktrain.isolation.patches.notes import read_notes
from dasktrain.isolation.sandbox import Sandbox
from dasktrain.project.code import MAX_FILE_BYTES, ProjectCode
from dasktrain.project.data_files import is_within
from dasktrain.runner.running_trial import RunningTrial
from dasktrain.scripts.hooks import handover
from dasktrain.spec.schema.config_file import with_params
from dasktrain.spec.schema.settings import suggest
from dasktrain.spec.work import CommandWork

NOTES = "params.notes"
_AS_A_KEY = r"""(?<!["']params)\.{0}\b|["']{0}["'.]"""
"""A name as an attribute or in quotes, but not as a pipeline's `"params.name"`."""


def check_config(work: CommandWork, code: ProjectCode) -> None:
    """Raise `SettingError` unless the snapshot has the config file, with a key for each param."""
    if (name := work.config) is None:
        return
    if (code.snapshot / name).is_file():
        _configured(work, name, code.snapshot / name)
        return
    if is_within(name, code.writable):
        problem = f"{name} lies in a writable folder, so trials would share it; move it"
    elif (code.project / name).is_file():
        problem = (
            f"{name} cannot be stored with the code: it is over {MAX_FILE_BYTES >> 20} MB, holds "
            "credentials, or is the pipeline or a file that the trial saves; name another"
        )
    else:
        problem = missing_file(name, code)
    raise SettingError("command.config", problem)


def missing_file(name: str, code: ProjectCode) -> str:
    """The error message for a file that the project lacks, with a suggestion from the snapshot."""
    stored = code.snapshot.rglob(f"*{Path(name).suffix}")
    known = [str(path.relative_to(code.snapshot)) for path in stored][:50]
    return f'there is no "{name}" in {code.project}; {suggest(name, known)}'


def _configured(work: CommandWork, name: str, file: Path) -> bytes:
    optional = work.params.keys() - work.unnamed_params.keys()
    return with_params(name, file.read_bytes(), work.params, optional)


def hand_over(work: CommandWork, sandbox: Sandbox, scratch: Path, parent: int) -> dict[str, str]:
    """Write the files from which the command reads its params. Returns variables to set for it.

    `parent` is the id of the process that starts the command.
    """
    variables = {}
    if work.config:
        _write_config(work, work.config, sandbox)
    uses_wandb = work.keys.get("args") == "wandb"
    if uses_wandb:
        import yaml

        values = {name: {"value": value} for name, value in work.desc.get("params", {}).items()}
        file = scratch / "wandb-params.yaml"
        file.write_text(yaml.safe_dump({"wandb_version": 1, **values}, sort_keys=False))
        variables["WANDB_SWEEP_PARAM_PATH"] = str(file)
    if work.options or work.config or uses_wandb:
        order = {
            "notes": str(scratch / NOTES),
            "parent": parent,
            "options": list(work.options),
            "switches": work.switches,
            "omitted": work.omitted_switches,
            "unmentioned": _unmentioned(work, sandbox),
            "config": work.config and str(sandbox.folder / work.config),
            "wandb": work.desc.get("params", {}) if uses_wandb else None,
        }
        (scratch / NOTES).write_bytes(b"")
        (file := scratch / "params.json").write_text(json.dumps(order))
        variables[handover.VARIABLE] = str(file)
    return variables


def _write_config(work: CommandWork, name: str, sandbox: Sandbox) -> None:
    """Set the params in the trial's copy of the config file, also in one from a checkpoint."""
    file = sandbox.folder / name
    sandbox.detach(file)
    if not sandbox.is_own(file.parent):
        raise TrialError(f"command.config: {name} is in a folder that trials share; move it")
    try:
        content, mode = _configured(work, name, file), stat.S_IMODE(file.stat().st_mode)
    except SettingError as error:
        raise TrialError(f"{error.key}: {error.problem}") from None
    except OSError as error:
        raise TrialError(f"command.config: {name} cannot be read: {error.strerror}") from None
    file.unlink()  # the file may be a link to the project's
    file.touch(mode | stat.S_IWUSR)
    file.write_bytes(content)


def _source(work: CommandWork, sandbox: Sandbox) -> str:
    """The text of the scripts that the command line names."""
    files = (sandbox.folder / word for word in work.words("run"))
    small = (f for f in files if os.path.isfile(f) and f.stat().st_size <= MAX_FILE_BYTES)
    return "\n".join(f.read_text(errors="replace") for f in small if os.access(f, os.R_OK))


def _unmentioned(work: CommandWork, sandbox: Sandbox) -> list[str]:
    """The params that are `False`, and whose `--name` appears nowhere in the script's source.

    The script's parser must define them. Steps that read a parent's model are exempt.
    """
    if work.gets_parent_files or not work.omitted_switches:
        return []
    quoted = set(re.findall(r"""["']--([\w.-]+)["']""", _source(work, sandbox)))
    return [name for name in work.omitted_switches if name not in quoted]


def confirm(work: CommandWork, trial: RunningTrial) -> None:
    """Raise `TrialError` if the script seems not to have read the trial's params."""
    assert trial.sandbox is not None
    if trial.gang.node_rank == 0 and (problem := doubt(work, trial.sandbox, trial.workspace)):
        raise TrialError(problem)


def doubt(work: CommandWork, sandbox: Sandbox, scratch: Path) -> str | None:
    """An error message if the running script seems not to have read its params, else `None`."""
    if not (notes := scratch / NOTES).exists():
        return None
    noted = functools.partial(read_notes, str(notes))
    taken, facts = noted(handover.TAKEN), noted(handover.FACT)
    for refusal in noted(handover.REFUSED):  # a shell script may have ignored the exit status
        return refusal
    for name, _, option in (note.partition(" ") for note in noted(handover.ABBREVIATED)):
        if name not in taken:
            return handover.abbreviation(name, option)
    for name in (name for name in _unmentioned(work, sandbox) if name not in taken):
        if handover.PARSED in facts:
            return handover.unknown_switch(name)
    for name in (name for name in work.omitted_switches if name not in taken):
        word = re.escape(name)
        turns_off = rf"--(no[-_]?{word}|{word}[= ](false|0))(?![\w.-])"
        if found := re.search(turns_off, _source(work, sandbox), re.IGNORECASE):
            way = found[0].removeprefix("--").replace(" ", "=").partition("=")
            return (
                f"params.{name} is false, for which args: flags passes nothing, but the script "
                f"seems to need {found[0]}; write {way[0]}: {json.dumps(way[2] or True)}"
            )
    if work.gets_parent_files:  # the script need not read inherited params
        return None
    if work.config and handover.BEGAN in facts and handover.READ_CONFIG not in facts:
        return (
            f"the script never opened its copy of {work.config}, so it did not get the params; "
            "name the file that it reads in command.config, and have it read by a relative path"
        )
    if work.keys.get("args") == "wandb" and not work.config:
        missed = [name for name in work.unnamed_params if name not in taken]
        return _unread_from_wandb(missed, handover.READ_WANDB in facts, sandbox) if missed else None
    return None


def _unread_from_wandb(missed: list[str], has_read_config: bool, sandbox: Sandbox) -> str | None:
    """An error message for `missed` params, unless the code names them and so may yet read them."""
    if not has_read_config:
        return (
            f"the script never read wandb.config, so it did not get {', '.join(missed)}; "
            "if it takes them as options, write args: values"
        )
    source = "\n".join(file.read_text(errors="replace") for file in sandbox.snapshot.rglob("*.py"))
    for name in missed:
        if not all(re.search(_AS_A_KEY.format(re.escape(x)), source) for x in name.split(".")):
            return (
                f"params.{name} seems to have no effect: no Python file of the project reads it "
                "from wandb.config by name; correct the name or remove it. If the script passes "
                "it on with **, add it to the defaults in wandb.init(config=...)"
            )
    return None
