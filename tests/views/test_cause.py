import pytest

from dasktrain.views.cause import cause

FRAMES = 'Traceback (most recent call last):\n  File "work.py", line 2, in train\n    step()\n'


@pytest.mark.parametrize(
    ("message", "line"),
    [
        (f"{FRAMES}ValueError: four", "ValueError: four"),
        (f"{FRAMES}AssertionError\nA note: on it", "AssertionError"),
        (f"{FRAMES}torch.Error: CUDA: bad access\nHint: debug", "torch.Error: CUDA: bad access"),
        (f"{FRAMES}Error: in Net:\n\tno key a\n\tno key b", "Error: in Net: no key a"),
        (f"{FRAMES}Error: \nbegins late\nends", "Error: begins late"),
        (f"{FRAMES}Error: in a worker\nOriginal {FRAMES}KeyError: 3\n", "KeyError: 3"),
        ("no traceback\nbut two lines\n", "but two lines"),
        (None, ""),
    ],
)
def test_the_cause_is_the_line_that_names_the_last_exception(message, line):
    assert cause(message) == line
