import re

import pytest
from jsonschema import Draft7Validator

from dasktrain.errors import InputError
from dasktrain.spec.checks.validation import validate_plans
from dasktrain.spec.json_schema import pipeline_schema
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.load.yaml_file import read_file, read_text
from dasktrain.spec.pipeline import PipelineSpec
from dasktrain.spec.planning.plan import plan_steps
from tests.harness import ROOT

VALIDATOR = Draft7Validator(pipeline_schema())
DEFAULTS = "defaults: {model: 'net:Net', data: 'net:load', trainer: {epochs: 2}}\n"
SEARCH = "type: search, trials: 2, space: {model.width: {choice: [1, 2]}}"


def step(keys, kind="type: train"):
    return f"{DEFAULTS}steps: [{{name: one, {kind}, {keys}}}]"


def queues(keys):
    return f"queues: {{{keys}}}\n{step('retries: 1')}"


def verdicts(text):
    """Whether the schema accepts a pipeline, and whether dasktrain does."""
    source = read_text(text, "pipeline.yaml")
    try:
        pipeline = PipelineSpec.model_validate(resolve_pipeline(source, "name"))
        validate_plans(plan_steps(pipeline, {}), source)
    except InputError:
        return VALIDATOR.is_valid(source.data), False
    return VALIDATOR.is_valid(source.data), True


def test_it_is_a_schema():
    Draft7Validator.check_schema(VALIDATOR.schema)


def test_every_example_passes():
    files = list((ROOT / "examples").glob("*/*.yaml"))
    assert len(files) >= 3
    for path in files:
        VALIDATOR.validate(read_file(path).data)


def test_every_whole_pipeline_in_the_docs_passes():
    pages = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    blocks = re.findall(r"^```yaml\n(.*?)^```", pages, re.DOTALL | re.MULTILINE)
    whole = [block for block in blocks if re.search(r"^steps:", block, re.MULTILINE)]
    assert len(whole) >= 2
    for block in whole:
        VALIDATOR.validate(read_text(block, "docs").data)


@pytest.mark.parametrize(
    "text",
    [
        "defaults: {type: train, function: 'a:b', retries: 3}\nsteps: [{name: one}]",
        step("model: {width: 3}, seed: 1, function: null, timeout: null"),
        step("trainer: {epochs: null, optimizer: {lr: 1e-3}, scheduler: cosine, compile: true}"),
        step("trainer: {metrics: [accuracy, {type: f1}], callbacks: 'a:B', transform: 'a:t'}"),
        step("trainer: {metrics: {top: 'a:m'}, transform: {train: {type: 'a:t', p: 1}}}"),
        step("trainer: {loader: {num_workers: 2, val: {batch_size: 9}}, optimizer: sgd}"),
        step("trainer: {stages: [{epochs: 1}, {adversarial: {eps: 0.1}}]}"),
        step("trainer: {stages: {'0': {epochs: 1}}}"),
        step("model: cnn, data: {type: images, path: pictures, size: 32}"),
        step("model: {type: mlp, depth: 0}, data: {type: csv, path: a, target: b, sep: tab}"),
        step("export: models, keep: all, resources: {gpus: 0.25}, from: null"),
        step("units: [{name: a, trainer: {epochs: 1}, lane: 1}], export: {folder: out}"),
        step("sampler: {type: tpe, startup_trials: 2}, pruner: none", SEARCH),
        step("sampler: {type: 'a:S', anything: 1}, pruner: asha", SEARCH),
        "steps: [{name: a, type: train, command: torchrun t.py, resources: {nodes: 2}}]",
        "steps: [{name: a, type: train, command: {run: [t, 1], args: hydra, model: m}}]",
        queues("system: slurm, partitions: [{name: gpu, gpus: 2, memory: 32GB}]"),
    ],
)
def test_short_forms_pass(text):
    assert verdicts(text) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "name: nothing",
        "steps: []",
        f"{DEFAULTS}steps: [{{name: one}}]",
        f"{DEFAULTS}steps: [{{type: train}}]",
        f"sede: 1\n{step('retries: 1')}",
        step("retries: 1").replace("epochs", "epoch"),
        step("retries: 1", "type: trian"),
        step("trails: 3", SEARCH),
        step("trials: 3"),
        step("keep: 0"),
        step("resources: {gpus: 1.5}"),
        step("objectives: {val_loss: minimize}"),
        step("trainer: {epochs: ten}"),
        step("trainer: {precision: half}"),
        step("trainer: {loader: {num_worker: 2}}"),
        step("trainer: {early_stopping: {patiense: 2}}"),
        step("trainer: {stages: [{device: cpu}]}"),
        step("model: net.Net"),
        step("model: {type: mlp, widht: 3}"),
        step("function: train"),
        step("sampler: bayes", SEARCH),
        step("pruner: {type: asha, reduction_factor: 1}", SEARCH),
        step("trials: 2, space: {model.width: [1, 2]}", "type: search"),
        step("trials: 2, space: {width: {choice: [1]}}", "type: search"),
        step("trials: 2, space: {model.width: {int: [1, 2, 3]}}", "type: search"),
        step("trials: 2, space: {model.width: {int: [1, 2], choice: [1]}}", "type: search"),
        "steps: [{name: a, type: train, command: {run: t, args: click}}]",
        "steps: [{name: a, type: train, command: {run: t, checkpiont: c}}]",
        step("resources: {nodes: 0}"),
        queues("system: pbs, partitions: [{name: gpu}]"),
        queues("system: slurm"),
        queues("system: slurm, partitions: [{name: gpu, gpu: 2}]"),
    ],
)
def test_typical_mistakes_fail(text):
    assert verdicts(text) == (False, False)
