"""Params in a script's own configuration file."""

import json
import random
import tomllib

import pytest
import yaml
from ruamel.yaml import YAML

from dasktrain.errors import SettingError
from dasktrain.spec.schema.config_file import with_params
from tests.harness import files_of
from tests.machines import start_on_a_far_node
from tests.scripts.test_running import search

YAML_TEXT = """\
# @package _global_
base: &base {lr: &lr 0.1, decay: 1e-3, eps: !!float 1e-8, betas: [0.9, 0.99]}
head: *base
tail:
  <<: *base
  rate: *lr
country: no
mode: 0755
time: 12:30
name: '1.5'
path: ${oc.env:HOME}/data
empty:
note: |
  two
  lines: é
a.b: 1
"""


def edited(text, params, name="c.yaml"):
    return with_params(name, text.encode(), params).decode()


def plain(data):
    return json.loads(json.dumps(data))


@pytest.mark.parametrize("load", [yaml.safe_load, YAML(typ="safe", pure=True).load])
@pytest.mark.parametrize("seed", range(20))
def test_yaml_1_1_and_1_2_read_the_params_and_every_other_value_as_before(load, seed):
    dice = random.Random(seed)
    keys = [("base", "lr"), ("head", "lr"), ("tail", "decay"), ("head", "betas", 1), ("empty",), ("a.b",), ("tail", "rate")]  # fmt: skip
    values = [1e-5, 2e20, 3, False, None, "no", "1e-5", "é: #\n", [1e-7, "on"], [{"k": 1}]]
    params, expected = {}, plain(load(YAML_TEXT))
    for *above, last in dice.sample(keys, 3):
        place = expected
        for part in above:
            place = place[part]
        place[last] = params[".".join(map(str, [*above, last]))] = dice.choice(values)
    text = edited(YAML_TEXT, params)
    assert json.dumps(load(text), sort_keys=True) == json.dumps(expected, sort_keys=True)
    assert text.startswith("# @package _global_\n")
    assert edited(text, params) == text


def test_a_param_that_a_placeholder_passes_needs_no_key_and_replaces_no_section():
    params = {"model": "big", "lr": 2, "n": 3}
    text = with_params("c.yaml", b"model: {width: 8}\nlr: 1", params, optional=params)
    assert yaml.safe_load(text) == {"model": {"width": 8}, "lr": 2}


def test_a_scripts_own_tags_stay():
    text = edited("a: !include b.yaml\nm: !new:Net\n  n: 1\nt: !!python/tuple [1]", {"m.n": 2, "t": [3]})  # fmt: skip
    tags = [node.tag for _, node in yaml.compose(text).value]
    assert tags == ["!include", "!new:Net", "tag:yaml.org,2002:python/tuple"]
    assert yaml.load(text, yaml.BaseLoader) == {"a": "b.yaml", "m": {"n": "2"}, "t": ["3"]}


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("c.json", '{"optim": {"lr": 1, "s": "1e-5"},\n\t"layers": [{"n": 1}]}', json.loads),
        ("c.json", '{"optim": {"lr": 1, "s": "1e-5"}, "layers": [{"n": 1}]}', yaml.safe_load),
        ("c.toml", '[optim]\nlr = 1 # rate\ns = "1e-5"\n[[layers]]\nn = 1\n', tomllib.loads),
        ("c.YML", "optim:\n  lr: 1\n  s: '1e-5'\nlayers:\n- n: 1\n", yaml.safe_load),
    ],
)
def test_each_format_gets_its_params(name, text, load, saved):
    text = edited(saved(text), {"optim.lr": 1e-5, "layers.0.n": False}, name)
    assert load(text) == {"optim": {"lr": 1e-5, "s": "1e-5"}, "layers": [{"n": False}]}


@pytest.mark.parametrize(
    ("name", "text", "params", "said"),
    [
        ("c.yaml", "optim: {lr: 1, wd: 2}", {"optim.rate": 1}, r'no key "optim.rate" \("optim" has lr, wd\)'),
        ("c.yaml", "optim: {lr: 1}\nn: 1", {"lr": 1}, r'top level has optim, n\); did you mean "optim.lr"'),
        ("c.yaml", "", {"lr": 1}, "^params.lr: c.yaml .* has no keys"),
        ("c.yaml", "lr: abc", {"lr.0": 1}, '"lr" has no keys'),
        ("c.yaml", "a: 1\nb: [", {}, "cannot be read.*line 2"),
        ("c.yaml", "a: 1\n---\na: 2", {}, "single document"),
        ("c.json", '{"a": 1,}', {}, "cannot be read.*line 1"),
        ("c.toml", "a = 1", {"a": [None]}, "TOML has no null"),
    ],
)  # fmt: skip
def test_what_cannot_be_set_is_refused(name, text, params, said):
    with pytest.raises(SettingError, match=said):
        edited(text, params, name)


def test_a_far_node_gets_the_config_and_a_resumed_trial_keeps_its_params(project):
    project.write("t.py", """
        import os, signal, sys, time, yaml

        config = yaml.safe_load(open("conf/c.yaml"))
        assert sys.argv[1:] == [] and config["kept"] is False
        start = int(open("last").read()) if os.path.exists("last") else 0
        for epoch in range(start + 1, 5):
            print(f"epoch {epoch} val_loss: {config['x'] * 2} began: {start}")
            with open("last", "w") as file:
                file.write(str(epoch))
            time.sleep(0.4)
            if epoch == 3 and not start:
                os.kill(os.getpid(), signal.SIGKILL)
    """)  # fmt: skip
    project.write("conf/c.yaml", "x: 5\nkept: no\n")
    project.write(".gitignore", "conf\n")
    command = {"run": "python t.py", "config": "conf/c.yaml", "checkpoint": "last"}
    project.pipeline(search(command, [1e-5], params={"y": 1}))
    said = project.cli("check", project.file, status=2)
    assert 'params.y: conf/c.yaml has no key "y" (its top level has x, kept)' in said
    project.pipeline(search(command, [1e-5]))
    before = files_of(project.folder)
    master, _ = start_on_a_far_node(project)
    master.ends()
    performance = project.open()["s"].best.performance
    assert performance["val_loss"] == 2e-5
    assert performance["began"] > 0
    assert files_of(project.folder) == before
