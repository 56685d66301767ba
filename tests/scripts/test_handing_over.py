"""What a real script parses, with the hooks and no cluster."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from dasktrain.scripts import params as handing
from dasktrain.scripts.process import HOOKS
from dasktrain.spec.work import work_of
from tests.harness import ROOT
from tests.scripts.test_running import search

PARSER = "import argparse; p = argparse.ArgumentParser(); add = p.add_argument\n"
SPELLED = "type=lambda text: {'true': True, 'false': False}[text]"


@pytest.fixture
def run(tmp_path):
    """Returns the first line that the script prints, as JSON, or else why the trial would fail."""
    sandbox = SimpleNamespace(folder=tmp_path, snapshot=tmp_path, detach=id, is_own=bool)

    def run(source, params, env=(), **keys):
        (tmp_path / "t.py").write_text("import json, sys\n" + textwrap.dedent(source))
        work = work_of({"command": {"run": "python t.py", **keys}, "params": params})
        program, *words = work.command_line(folder="", parent_model=None, checkpoint=None)
        paths = [
            str(ROOT / "dasktrain/isolation/patches/startup"),
            os.environ.get("PYTHONPATH", ""),
        ]
        variables = os.environ | dict(env) | {"PYTHONPATH": os.pathsep.join(paths)}
        variables |= handing.hand_over(work, sandbox, tmp_path, os.getpid()) | {
            "DASKTRAIN_HOOKS": HOOKS
        }
        line = [sys.executable if program == "python" else program, *words]
        done = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
        if done.returncode:
            return f"at once: {done.stderr}"
        return handing.doubt(work, sandbox, tmp_path) or json.loads(done.stdout.splitlines()[0])

    return run


def shown(expression):
    return f"\nprint(json.dumps({expression}))"


@pytest.mark.parametrize(("args", "value"), [("flags", False), ("flags", True), ("values", False)])
@pytest.mark.parametrize(
    ("options", "on"),
    [
        ("add('--use-it', action='store_true')", "a.use_it"),
        ("add('--use-it', action=argparse.BooleanOptionalAction, default=True)", "a.use_it"),
        ("add('--use-it', action=argparse.BooleanOptionalAction)", "a.use_it"),
        (f"add('--use-it', nargs='?', const=True, default=True, {SPELLED})", "a.use_it"),
        (f"add('--use-it', required=True, {SPELLED})", "a.use_it"),
        ("add('--use-it', type=bool, default=True)", "a.use_it"),
        ("add('--use-it', type=int, default=1)", "a.use_it == 1"),
        ("add('--use-it', default='True')", "a.use_it == 'True'"),
        ("add('--use-it', action='store_false')", "a.use_it"),
        ("add('--plain', dest='use_it', action='store_false')", "a.use_it"),
        ("add('--no-use-it', action='store_true')", "not a.no_use_it"),
        ("add('--use-it', dest='frozen', action='store_false')", "not a.frozen"),
        ("add('--use-it', dest='kind', action='store_const', const='x')", "a.kind == 'x'"),
    ],
)
def test_argparse_parses_the_boolean_that_the_record_has(run, options, on, args, value):
    source = f"{PARSER}{options}; add('rest', nargs='...'); a = p.parse_args(){shown(on)}"
    assert run(source, {"use-it": value}, args=args) is value


OTHER_PARSERS = {
    "two parsers": PARSER + """
add("--config"); _, rest = p.parse_known_args()
q = argparse.ArgumentParser(); q.add_argument("--aug", action=argparse.BooleanOptionalAction)
q.set_defaults(aug=True); print(json.dumps(q.parse_args(rest).aug))""",
    "subparsers": PARSER + """
sys.argv.insert(1, "fit"); add("--aug-file")
p.add_subparsers().add_parser("fit").add_argument("--aug", type=bool, default=True)
print(json.dumps(p.parse_args().aug))""",
    "optparse": """
import optparse
p = optparse.OptionParser(); p.add_option("--no-aug", dest="aug", action="store_false", default=True)
print(json.dumps(p.parse_args()[0].aug))""",
    "click": """
import click
click.command()(click.option("--aug/--plain", default=True)(lambda aug: print(json.dumps(aug))))()""",
    "typer": "import typer\ndef main(aug: bool = True): print(json.dumps(aug))\ntyper.run(main)",
    "absl": """
from absl import app, flags
aug = flags.DEFINE_bool("aug", True, ""); app.run(lambda _: print(json.dumps(aug.value)))""",
    "tyro": "import tyro\ndef main(aug: bool = True): print(json.dumps(aug))\ntyro.cli(main)",
    "fire": "import fire\ndef main(aug=True): print(json.dumps(aug))\nfire.Fire(main)",
    "jsonargparse": """
import jsonargparse
def main(aug: bool = True): print(json.dumps(aug))
jsonargparse.auto_cli(main)""",
    "sys.argv": "print(json.dumps('--aug' in sys.argv))",
}  # fmt: skip


@pytest.mark.parametrize("name", OTHER_PARSERS)
def test_false_turns_an_option_off_in_other_parsers(run, name):
    if name in ("tyro", "fire", "jsonargparse") and not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed")
    assert run(OTHER_PARSERS[name], {"aug": False}) is False


def test_fire_without_a_component_finds_the_scripts_functions(run):
    if not importlib.util.find_spec("fire"):
        pytest.skip("fire is not installed")
    source = "import fire\ndef main(aug=True): print(json.dumps(aug))\nfire.Fire()"
    assert run(source, {"aug": False}, run="python t.py main") is False


def test_hugging_faces_parser_and_a_launchers_own_options(run):
    source = """
        import dataclasses, transformers
        Options = dataclasses.make_dataclass("Options", [("standalone", bool, True)])
        (options,) = transformers.HfArgumentParser(Options).parse_args_into_dataclasses()
        print(json.dumps(options.standalone))
    """
    line = "python -m torch.distributed.run --standalone --local-addr=127.0.0.1 t.py"
    assert run(source, {"standalone": False}, run=line) is False


def test_a_placeholder_and_false_as_text_are_parsed_as_false_too(run):
    source = f"{PARSER}add('--a', type=bool); add('--b', type=bool){shown('vars(p.parse_args())')}"
    parsed = run(source, {"x": False, "b": "False"}, run="python t.py --a {params.x}")
    assert parsed == {"a": False, "b": False}


def test_false_still_omits_an_option_that_is_unset_or_negative(run):
    options = "add('--resume'); add('--clip', type=float); add('--no-cuda', action='store_false')"
    params = {"resume": False, "clip": False, "no-cuda": False}
    parsed = run(f"{PARSER}{options}{shown('vars(p.parse_args())')}", params)
    assert parsed == {"resume": None, "clip": None, "no_cuda": True}


@pytest.mark.parametrize(
    ("source", "params", "said"),
    [
        ("add('--aug', action='store_true'); p.set_defaults(aug=True); p.parse_args()", {"aug": False}, "at once: dasktrain: params.aug is false, but the script has parsed aug=True"),
        ("add('--aug', default='strong'); p.parse_args()", {"aug": False}, "parsed aug='strong'"),
        ("add('--augment', type=bool, default=True); p.parse_args()", {"aug": False}, "at once: dasktrain: params.aug is false, but the script's parser has no option --aug"),
        ("p.parse_known_args()", {"aug": False}, "has no option --aug"),
        ("add('--lr-decay'); p.parse_args()", {"lr": 1}, "at once: dasktrain: the script has no option --lr, and argparse would take it for --lr-decay"),
        ("add('--lr-decay'); p.parse_known_args()", {"lr": 1}, "rename params.lr to params.lr-decay"),
        ("'Run it with --compile=False on a CPU.'", {"compile": False}, 'write compile: "False"'),
        ("aug = '--no-aug' not in sys.argv", {"aug": False}, "write no-aug: true"),
    ],
)  # fmt: skip
def test_a_param_that_may_not_have_taken_effect_is_refused(run, source, params, said):
    assert said in run(f"{PARSER}{source}{shown(0)}", params)


def test_a_first_parser_does_not_take_a_later_ones_option_for_its_own(run):
    source = f"""{PARSER}add('--model-config'); a, rest = p.parse_known_args()
q = argparse.ArgumentParser(); q.add_argument('--model', nargs='+')"""
    expression = "[a.model_config, q.parse_args(rest).model]"
    assert run(source + shown(expression), {"model": ["a", "b"]}) == [None, ["a", "b"]]


def test_a_config_that_the_script_does_not_read_is_refused(run, tmp_path):
    for name in ("c.json", "other.json"):
        (tmp_path / name).write_text('{"x": 1}')
    assert run(shown("json.load(open('c.json'))"), {"x": 2}, config="c.json") == {"x": 2}
    assert "never opened" in run(shown("json.load(open('other.json'))"), {"x": 2}, config="c.json")


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandb_config_has_the_params_over_the_scripts_defaults(run, mode):
    source = f"""{PARSER}import wandb
add('--lr', type=float, default=1); args = p.parse_args()
wandb.init(config={{**vars(args), 'optim': {{'eps': 1, 'wd': 2}}, 'a.b': 1}})
wandb.config.update({{'lr': 5}}, allow_val_change=True)
c = wandb.config{shown("[sys.argv[1:], args.lr, c.lr, c.optim, c.tied, c['a.b']]")}"""
    params = {"lr": 1e-5, "optim": {"eps": 1e-8}, "tied": False, "a": {"b": "no"}}
    got = run(source, params, {"WANDB_MODE": mode, "WANDB_ERROR_REPORTING": "false"}, args="wandb")
    assert got == [[], 1e-5, 1e-5, {"eps": 1e-8, "wd": 2}, False, "no"]


def test_a_script_that_only_writes_wandb_config_is_refused(run):
    source = "import wandb; wandb.init(config={'lr': 1}); wandb.config.n = 1; wandb.log({'a': 1})"
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    assert "never read wandb.config" in run(source + shown(0), {"lr": 2}, env, args="wandb")


@pytest.mark.parametrize(
    ("defaults", "reads", "params", "unread"),
    [
        ("{'lr': 1}", "print(c, file=sys.stderr); c.lr", {"lrr": 2}, "lrr"),
        ("None", "c.get('lr', 1)", {"lrr": 2}, "lrr"),
        ("{'lr': 1}", "dict(c)['lr']", {"lr": 2, "lrr": 2}, "lrr"),
        ("{'optim': {'eps': 1}}", "c.optim['eps']", {"optim": {"epss": 2}}, "optim.epss"),
        ("{'optim': {'lr': 1}}", "c.optim['lr']", {"optimm": {"lr": 2}}, "optimm.lr"),
        ("{'epochs': 1}", "[epoch for epoch in range(c.epochs)]", {"epoch": 2}, "epoch"),
        ("{f'size{i}': 1 for i in (1, 2)}", "c['size' + '1']", {"size1": 2, "size2": 2}, None),
        ("None", "c.opt == 'sgd' and c.momentum", {"opt": "adam", "momentum": 2}, None),
        ("None", "c['size' + '1'], c.get('size' + '2')", {"size1": 2, "size2": 2}, None),
        ("{'lr': 1}", "dict(**c.optim)", {"optim": {"eps": 2}}, None),
        ("None", "dict(**c)", {"depth": 2, "extra": {}, "optim": {"eps": 2}}, None),
    ],
)
def test_a_wandb_param_that_is_neither_read_nor_named_is_refused(
    run, defaults, reads, params, unread
):
    source = f"import wandb; c = wandb.init(config={defaults}).config; {reads}{shown(0)}"
    got = run(source, params, {"WANDB_MODE": "disabled"}, args="wandb")
    assert got.startswith(f"params.{unread} seems to have no effect") if unread else got == 0


def test_a_run_records_only_the_false_that_took_effect(project):
    project.write("on.py", f"{PARSER}add('--x', type=bool, default=True)\nprint('val_loss:', int(p.parse_args().x))")  # fmt: skip
    project.write("deaf.py", f"{PARSER}p.parse_known_args(); print('val_loss: 0')")
    deaf = search("python deaf.py", [False], name="deaf")
    project.pipeline(search("python on.py", [True, False]), deaf)
    assert "has no option --x to turn off" in project.run(status=1)
    best = project.open()["s"].best
    assert (best.hps, best.performance) == ({"params.x": False}, {"val_loss": 0})
