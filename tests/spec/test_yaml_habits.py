import pytest

from dasktrain.errors import InputError
from dasktrain.spec.resolving import resolve_pipeline
from dasktrain.spec.yaml_file import read_text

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
