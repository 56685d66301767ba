"""The pipeline that `init` makes of a W&B sweep file."""

import pytest

from dasktrain.cli.commands.authoring import write_pipeline_for
from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.spec.load.yaml_file import read_file, read_text
from tests.documents import blocks

HEAD = "program: train.py\nmethod: random\nmetric: {name: val/loss}\n"
READS_CONFIG = "import wandb\nrun = wandb.init()\nprint('val_loss:', run.config.lr)"


@pytest.fixture
def translated(tmp_path):
    def translated(sweep, script=""):
        (tmp_path / "train.py").write_text(script)
        (tmp_path / "sweep.yaml").write_text(sweep)
        write_pipeline_for(tmp_path / "sweep.yaml")
        plan = prepare(load(tmp_path / "pipeline.yaml"), None).plans["sweep"]
        return read_file(tmp_path / "pipeline.yaml").data["steps"][0], plan.examples[0].work

    return translated


def test_the_guides_sweep_gives_the_guides_pipeline(translated):
    sweep, pipeline = blocks("wandb.md", "yaml")
    assert [translated(sweep, READS_CONFIG)[0]] == read_text(pipeline, "page").data["steps"]


@pytest.mark.parametrize(
    ("spec", "domain"),
    [
        ("values: [yes, 'no', 1e-5, [1]]", {"choice": [True, "no", 1e-5, [1]]}),
        ("min: 1, max: 4", {"int": [1, 4]}),
        ("min: 1, max: 4.0", {"uniform": [1, 4]}),
        ("distribution: q_uniform, min: 30, max: 100, q: 16", {"int": [32, 96], "step": 16}),
        ("distribution: q_uniform, min: 0.3, max: 0.7, q: 0.1", {"uniform": [0.3, 0.7], "step": 0.1}),
        ("distribution: log_uniform, min: -1, max: 0", {"loguniform": [0.367879441171, 1]}),
        ("distribution: inv_log_uniform, min: 0, max: 1", {"loguniform": [0.367879441171, 1]}),
        ("distribution: inv_log_uniform_values, min: 2, max: 3", {"loguniform": [2, 3]}),
        ("distribution: q_log_uniform_values, min: 2, max: 64", {"logint": [2, 64]}),
    ],
)  # fmt: skip
def test_a_distribution_becomes_its_domain(translated, spec, domain):
    step, _ = translated(f"{HEAD}parameters: {{a: {{parameters: {{b: {{{spec}}}}}}}}}")
    assert step["space"] == {"params.a.b": domain}


@pytest.mark.parametrize(
    ("macro", "words"),
    [
        ("args", ["--n=[1,2]", '--o={"lr":0.5}', "--t=false"]),
        ("args_no_boolean_flags", ["--n=[1,2]", '--o={"lr":0.5}']),
        ("args_no_equals", ["--t", "false", "--n", "[1,2]", "--o", '{"lr":0.5}']),
        ("args_no_hyphens", ["n=[1,2]", "t=false", "o.lr=0.5"]),
        ("args_override_hydra", ["++t=false", "++n=[1,2]", "++o.lr=0.5"]),
    ],
)
def test_a_macro_becomes_the_agents_words(translated, macro, words):
    command = (
        f"command: ['${{env}}', A=1, '${{interpreter}}', '${{program}}', '${{{macro}}}', 'x {{y}}']"
    )
    parameters = (
        "{t: {values: [false, true]}, n: {value: [1, 2]}, o: {parameters: {lr: {value: 0.5}}}}"
    )
    _, work = translated(f"{HEAD}{command}\nparameters: {parameters}")
    assert work.example_line == ["env", "A=1", "python", "train.py", *words, "x {y}"]


def test_hyperband_by_its_last_bracket(translated):
    band = "early_terminate: {type: hyperband, max_iter: 27, s: 2}"
    step, _ = translated(f"{HEAD}parameters: {{a: {{values: [1, 2]}}}}\n{band}")
    assert step["pruner"] == {"type": "asha", "first_rung": 3, "reduction_factor": 3}


def test_each_part_with_no_equivalent_is_named_with_its_value(translated, tmp_path):
    sweep = """\
program: train.py
method: custom
metric: {name: loss, impute: worst}
parameters:
  a: {distribution: normal, mu: 3}
  b: {values: [1, 2], probabilities: [0.9, 0.1]}
  c: {distribution: q_log_uniform_values, min: 8, max: 64, q: 8}
  d: {min: 5, max: 1}
  e: 0.1
command: [python, "${program}", "${args_json_file}"]
early_terminate: {type: envelope}
controller: {type: local}
"""
    with pytest.raises(InputError) as refusal:
        translated(sweep)
    lines = {int(line.split(":")[1]): line for line in str(refusal.value).splitlines()}
    values = {2: "custom", 3: "worst", 5: "normal", 6: "[0.9, 0.1]", 7: "not 8", 8: "reversed", 9: "0.1", 10: "args_json_file", 11: "envelope", 12: "local"}  # fmt: skip
    assert {number: value for number, value in values.items() if value in lines[number]} == values
    assert not (tmp_path / "pipeline.yaml").exists()


def test_a_translated_sweep_runs(project):
    project.write("train.py", READS_CONFIG)
    project.write("sweep.yaml", "program: train.py\nmethod: grid\nmetric: {name: val_loss}\nparameters: {lr: {values: [1e-5]}}")  # fmt: skip
    project.cli("init", "sweep.yaml", cwd=project.folder)
    project.run(env={"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"})
    assert project.open()["sweep"].best.performance["val_loss"] == 1e-5
