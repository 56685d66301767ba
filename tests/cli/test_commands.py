import json
import os
import re
import signal
import sys

import pytest
import typer

import dasktrain
from dasktrain.cli.commands import app
from dasktrain.launch.request import Request, UpdateFlags
from dasktrain.nodes.options import Options
from tests.documents import page
from tests.harness import DASKTRAIN

_LAUNCH = "--cpus --gpu-ids --label --keep-results --redo --retry-failed --dashboard --detach"
_NODES = "--listen --hosts --remote-command --scheduler"
FLAGS = {
    "init": "",
    "check": "--set",
    "run": f"{_LAUNCH} --out --set --update --smoke",
    "master": f"{_LAUNCH} --out --set --update {_NODES}",
    "resume": f"{_LAUNCH} --project --crashed {_NODES}",
    "worker": "--cpus --gpu-ids --label --scratch --cache-size --wait --address",
    "top": "--hosts --remote-command --json --watch",
    "stop": "",
    "set": "",
    "status": "--json --watch",
    "logs": "--follow -f",
    "predict": "--output -o --step --id --keep --probabilities --set",
    "serve": "--port",
    "rerun": "--pdb --current-code --from-checkpoint",
    "export": "--step --id",
    "compare": "--html",
    "track": "--mlflow",
    "report": "",
    "ls": "--all",
    "clean": "--yes",
    "schema": "",
}


def flags():
    return {
        name: {flag for one in command.params for flag in one.opts if flag.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }


def test_the_commands_and_flags_are_frozen():
    assert flags() == {name: set(words.split()) for name, words in FLAGS.items()}


def test_the_public_names_are_frozen():
    assert dasktrain.__all__ == [
        *("DasktrainError", "InputError", "Pipeline", "Record", "Run", "RunFailed", "Search"),
        *("SearchTrial", "StepResult", "Trial", "find", "open_run", "run"),
    ]
    assert [getattr(dasktrain, name).__name__ for name in dasktrain.__all__] == dasktrain.__all__


def test_the_reference_lists_each_command_with_its_flags():
    text = page("reference/cli.md")
    documented = {name: set() for name in re.findall(r"^\| `([a-z]+)", text, re.MULTILINE)}
    for written, commands in re.findall(r"^\| (`--.*?) \| (.*?) \|", text, re.MULTILINE):
        for name in commands.split(", "):
            documented[name] |= set(re.findall(r"`(-[\w-]+)", written))
    assert documented == flags()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("", "Usage"),
        ("rnu", "No such command"),
        ("run", "PIPELINE"),
        ("run p.yaml --cpus 0", "--cpus"),
        ("logs here step one", "Invalid value for 'ID'"),
        ("status nowhere", "nowhere is not a run folder"),
        ("status . --watch --json", "do not go together"),
        ("logs nowhere --follow", "nowhere is not a run folder"),
        ("report .", "is not a run folder"),
        ("ls nowhere", "nowhere is not a folder"),
    ],
)
def test_a_usage_error_exits_2(project, arguments, says):
    output = project.cli(*arguments.split(), status=2)
    assert says in output
    assert "Traceback" not in output


@pytest.mark.parametrize("command", ["--help", "status RUN", "status RUN --watch", "ls RUN"])
def test_looking_imports_nothing_heavy(project, ended_run, command):
    arguments = command.replace("RUN", str(ended_run)).split()
    output = project.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "dask", "distributed", "pandas", "numpy", "optuna", "rich"}


# Ctrl-C goes to the whole foreground group, here at the moment that a module is imported.
_INTERRUPT_AT = """
import os, signal, sys

os.setsid()
MODULE = sys.argv.pop(1)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == MODULE:
        os.killpg(0, signal.SIGINT)

sys.addaudithook(interrupt)
from dasktrain.cli.main import main
main()
"""


@pytest.mark.parametrize("module", ["typer", "pydantic_core", "ruamel.yaml", "distributed"])
def test_ctrl_c_during_the_start_exits_130_with_no_traceback(project, module):
    project.write("work.py", "def train(trial): pass")
    project.pipeline({"name": "fit", "type": "train", "function": "work:train"})
    run = ["run", project.file, "--out", project.out]
    output = project.spawn([sys.executable, "-P", "-c", _INTERRUPT_AT, module, *run]).ends(130)
    assert "Traceback" not in output
    project.assert_no_process_is_left()


def test_ctrl_c_while_a_pipeline_module_is_imported_ends_that_too(project):
    project.write("slow.py", "import signal\nprint('importing', flush=True)\nsignal.pause()")
    argv = [sys.executable, "-P", "-c", _INTERRUPT_AT, "", "run", "slow:pipeline"]
    command = project.spawn(argv, cwd=project.folder)
    command.until_it_says("importing")
    os.killpg(command.pid, signal.SIGINT)
    assert "Traceback" not in command.ends(130)
    project.assert_no_process_is_left()


def test_bash_completes_commands_flags_and_steps(project, ended_run):
    script = f"""
        dasktrain() {{ {" ".join(DASKTRAIN)} "$@"; }}
        eval "$(dasktrain --show-completion)"
        offer() {{
            COMP_WORDS=(dasktrain "$@"); COMP_CWORD=$#
            _dasktrain_completion {sys.prefix}/bin/dasktrain; echo "${{COMPREPLY[*]}}"
        }}
        offer sta; offer status --w; offer logs {ended_run} se
    """
    output = project.spawn(["bash", "-c", script]).ends()
    assert output.splitlines() == ["status", "--watch", "search"]


def test_schema_prints_json(project):
    assert json.loads(project.cli("schema"))["required"] == ["steps"]


def test_flags_are_parsed_into_a_request():
    request = Request.from_flags(
        None, out=None, gpu_ids="0,1", hosts=None, keep_results=True, redo=["a"], retry_failed=False
    )
    assert request.options == Options(gpu_ids=("0", "1"))
    assert request.flags == UpdateFlags(keep_results=True, redo=("a",))
