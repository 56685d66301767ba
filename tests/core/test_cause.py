import pytest

from dasktrain.core.cause import cause
from dasktrain.results.report.values import without_numbers

FRAMES = 'Traceback (most recent call last):\n  File "work.py", line 2, in train\n    step()\n'


@pytest.mark.parametrize(
    ("message", "line"),
    [
        (f"{FRAMES}ValueError: four", "ValueError: four"),
        (f"{FRAMES}AssertionError\nA note: on it", "AssertionError at work.py:2"),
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


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("rate 0.5 at step 3", "rate -1e-05 at step 1,024", True),
        ("Tried to allocate 2.00 GiB", "Tried to allocate 512.00 MiB", True),
        ("<Net at 0x7f3a9c>", "<Net at 0x7fbb10>", True),
        ("shapes (64x10 and 32x5)", "shapes (0x784 and 128x5)", True),
        ("KeyError: 'a'", "KeyError: 'b'", False),
        ("KeyError: 3", "IndexError: 3", False),
    ],
)
def test_causes_are_the_same_if_only_their_numbers_differ(one, other, is_same):
    assert (without_numbers(one) == without_numbers(other)) is is_same
