import pytest

from dasktrain.errors import InputError
from dasktrain.spec.load.overrides import apply_overrides
from dasktrain.spec.load.resolving import resolve_pipeline
from dasktrain.spec.load.yaml_file import read_text, to_yaml

STEP = 'steps: [{name: fit, type: train, function: "t:fit", params: %s}]\n'


@pytest.mark.parametrize(
    "text",
    [
        "---\n" + STEP % "{lr: 1}" + "---\n",
        "---\n# a title\n---\n" + STEP % "{lr: 1}" + "...\n---\n# the end\n",
        "seed: 0\t# any number\n\t# so is this\n\t\n" + STEP % "{lr:\t1}\t",
        "x-common: &c {lr: 1}\n" + STEP % "*c",
        "%YAML 1.2\n---\n" + STEP % "{lr: 1}",
    ],
)
def test_a_habit_of_other_tools_is_accepted(text):
    assert resolve_pipeline(read_text(text, "p"), "p")["steps"][0]["params"] == {"lr": 1}


def test_a_tab_within_quotes_or_a_block_is_text():
    text = "a: \"x\ty\"\t# one\nb: |\t# two\n  x\ty\n  \tz\nc: '\t'\n"
    assert read_text(text, "p").data == {"a": "x\ty", "b": "x\ty\n\tz\n", "c": "\t"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("%YAML 1.3\n---\na: 1", "p:1: YAML 1.3 is unknown"),
        ("# a title\n%YAML 2.0\n---\na: 1", "p:2: YAML 2.0 is unknown"),
        ("a: 1\n---\nb: 2", "p:3: a second document"),
        ("a:\n\tb: 1", "p:2: a tab cannot be used"),
    ],
)
def test_the_rest_is_refused_with_its_line(text, problem):
    with pytest.raises(InputError, match=problem):
        read_text(text, "p")


def resolved(text, *overrides):
    return resolve_pipeline(apply_overrides(read_text(text, "p"), overrides), "p")["steps"][0]


@pytest.mark.parametrize(
    ("text", "overrides", "where"),
    [
        (STEP % "{augment: no}", [], "p:1: steps.fit.params.augment"),
        (STEP % "{data: {flips: [Off]}}", [], "p:1: steps.fit.params.data.flips.0"),
        ("x-common: &c {augment: YES}\n" + STEP % "{<<: *c}", [], "steps.fit.params.augment"),
        ("defaults: {params: {augment: on}}\n" + STEP % "{}", [], "p:1: defaults.params.augment"),
        (STEP % "{}, space: {params.augment: {choice: [no, 1]}}", [], "params.augment.choice.0"),
        (STEP % "{}", ["steps.fit.params.augment=no"], "--set steps.fit.params.augment=no"),
        (STEP % "{}", ["steps.fit.params={augment: no}"], "steps.fit.params.augment"),
    ],
)
def test_a_bare_no_in_params_is_refused(text, overrides, where):
    with pytest.raises(InputError, match=f"{where}.*(true|false).*quote"):
        resolved(text, *overrides)


def test_a_quoted_no_is_text_and_stays_quoted():
    text = STEP % "{a: 'no', b: no, target: y}, units: [{name: no}]"
    step = resolved(text, "steps.fit.params.b='off'")
    assert step["params"] == {"a": "no", "b": "off", "target": "y"}
    assert resolved(to_yaml({"steps": [step]})) == step
