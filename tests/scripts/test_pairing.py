"""Which model is kept, from an account alone."""

import pytest

from dasktrain.runner.saving.pairing import Doubt, Saved, Scored, choose


def kept(account, *, best=False, **options):
    """In `account`, a number is a report, S a save, L one after a load, T optimizer steps, and | a resume.

    Returns the number of the save and the score of its report.
    """
    scores, saves, phase, attempt = [], [], 0, 0
    for word in account.split():
        phase, attempt = phase + (word == "T"), attempt + (word == "|")
        if word in "SL":
            saves.append(Saved(len(scores), phase, follows_a_load=word == "L"))
        elif word not in "T|":
            scores.append(Scored(len(scores) + 1, {"loss": float(word)}, phase, attempt))
    found = choose(scores, saves, ("loss", "min"), best=best, **options)
    return found.cause if isinstance(found, Doubt) else (found.save + 1, scores[found.report].metrics["loss"])  # fmt: skip


@pytest.mark.parametrize(
    ("account", "by_default", "at_best"),
    [
        ("S 5 S 1 6", (2, 1), (2, 1)),
        ("5 S 1 S 6", (2, 1), (2, 1)),
        ("5 S 1 S 6 S", (3, 6), (2, 1)),
        ("S 5 S 1 S 6", (3, 6), (2, 1)),
        ("5 1 6 S", (1, 6), "only at the end"),
        ("5 6 1 S", (1, 1), (1, 1)),
        ("1 S | 5 S 6 7", (1, 1), (1, 1)),
        ("1 S | 5 S 6 S 7 S", (4, 7), (1, 1)),
        ("1 S | 5 S 4 S", "does not show", (1, 1)),
        ("5 S 1 S nan", (2, 1), (2, 1)),
        # A save of untrained weights, and a score of them.
        ("S 5 S 6 7 1 S 8", (3, 1), (3, 1)),
        ("S 5 S 1 S 6 S", (4, 6), "does not show"),
        ("S T 5 S T 1 S T 6 S", (4, 6), (3, 1)),
        ("9 T S 5 T S 1 T S 6", (3, 6), (2, 1)),
        ("T 5 T 1 T 6 L 1", (1, 1), (1, 1)),
        ("S S S 4", (3, 4), (3, 4)),
        ("T 1 S T 2 T S T 3 T S T 4 T S", "does not show", "does not show"),
        # Saves at every epoch, and a score at every second.
        ("T S T 1 S T S T 2 S T S", (4, 2), (2, 1)),
        ("S 1 S S 2 S S", "does not show", "does not show"),
        ("T S T 1 T S T 2 T S", "does not show", "does not show"),
    ],
)
def test_the_kept_model_is_one_that_was_scored(account, by_default, at_best):
    for found, expected in ((kept(account), by_default), (kept(account, best=True), at_best)):
        assert expected in found if isinstance(expected, str) else found == expected


def test_weights_that_are_loaded_after_the_last_report_are_not_that_reports():
    assert "unscored" in kept("T 5 T 1 T 6 S", has_reloaded=True)
    assert kept("T 5 T 1 T 6 S", best=True, has_reloaded=True) == (1, 1)
    assert kept("T 5 S T 1 S T 6 S", has_reloaded=True) == (2, 1)
