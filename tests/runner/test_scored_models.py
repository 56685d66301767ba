"""A function's kept model is the one that its score was reported for."""

import copy
import itertools
import math
import random

import pytest
import torch

from dasktrain.errors import TrialError
from tests.runner.attempts import Killed, run

LOSSES = [0.9, 0.5, 0.1, 0.6, 0.4, 0.7]


def score_of(done):
    if done.model.suffix == ".pt":
        return torch.load(done.model)["loss"].item()
    return float(done.model.read_text())


class Net:
    """Its weight is its loss. With `steps`, an optimizer of torch sets it."""

    def __init__(self, trial, steps):
        self.trial, self.loss = trial, torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        self.optimizer = torch.optim.SGD([self.loss], 1) if steps else None

    def train(self, loss):
        self.loss.data.fill_(loss)
        if self.optimizer:
            self.optimizer.step()

    def save(self):
        self.trial.save_model({"loss": self.loss})


def loop(losses, order, policy, *, steps=False, forgets=False, kills=(), returns=None):
    kills = set(kills)

    def die_at(*place):
        if place in kills:
            kills.remove(place)
            raise Killed

    def function(trial):
        net, (done, best) = Net(trial, steps), trial.restore() or (0, math.inf)
        best = math.inf if forgets else best
        for epoch, loss in list(enumerate(losses, 1))[done:]:
            die_at("training", epoch)
            net.train(loss)
            is_due = {"each": True, "better": loss < best, "end": False}[policy]
            best = min(best, loss)
            if is_due and order == "before":
                net.save()
            trial.report({"loss": loss}, checkpoint=(epoch, best), last=epoch == len(losses))
            die_at("reported", epoch)
            if is_due and order == "after":
                net.save()
        if policy == "end":
            net.train(losses[-1])
            net.save()
        return returns and returns(best)

    return function


@pytest.mark.parametrize("seed", range(80))
def test_any_habit_keeps_the_model_of_an_undisturbed_run(tmp_path, seed):
    pick = random.Random(seed)
    losses = pick.sample([n / 16 for n in range(1, 16)], pick.randint(2, 6))
    policy, score = pick.choice(["each", "better", "better"]), pick.choice(["saved", "best"])
    places = list(itertools.product(["training", "reported"], range(1, len(losses) + 1)))
    function = loop(
        losses, pick.choice(["before", "after"]), policy, steps=pick.random() < 0.5,
        forgets=pick.random() < 0.5, kills=pick.sample(places, pick.randint(0, 2)),
    )  # fmt: skip
    rungs = sorted(pick.sample(range(1, len(losses)), pick.randint(0, len(losses) - 1)))
    done = run(function, tmp_path, rungs, score=score)
    right = losses[-1] if (policy, score) == ("each", "saved") else min(losses)
    assert (done.performance["loss"], score_of(done)) == (right, right)
    assert done.epoch == losses.index(right) + 1
    assert [path.name for path in done.folder.glob(".dasktrain/**/*.pt")] == ["model.pt"]


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_forgetful_function_keeps_its_best_without_training_again(tmp_path, order):
    done = run(loop([0.1, 0.5, 0.6, 0.7, 0.8], order, "better", forgets=True), tmp_path, [1, 3])
    assert (score_of(done), done.restarts, done.master.commits) == (0.1, 0, [1, 2, 3, 4, 5])


def test_a_model_saved_at_the_end_has_the_last_score_and_is_no_best(tmp_path):
    done = run(loop(LOSSES, None, "end"), tmp_path / "saved", [2])
    assert (done.performance["loss"], score_of(done), done.epoch) == (0.7, 0.7, 6)
    with pytest.raises(TrialError, match=r"needs the model of epoch 3.*score: last"):
        run(loop(LOSSES, None, "end"), tmp_path / "best", score="best")


def test_last_goes_by_the_last_report_whatever_was_saved(tmp_path):
    done = run(loop(LOSSES, "after", "better"), tmp_path, score="last")
    assert (done.performance["loss"], score_of(done), done.epoch) == (0.7, 0.1, None)


def test_returned_metrics_win_unless_they_repeat_a_forgotten_best(tmp_path):
    done = run(loop(LOSSES, "after", "better", returns=lambda _: 7), tmp_path / "own")
    assert (done.performance, score_of(done)) == ({"loss": 7}, 0.1)
    done = run(loop(LOSSES, "after", "better", forgets=True, returns=float), tmp_path, [3])
    assert (done.performance, score_of(done)) == ({"loss": 0.1}, 0.1)


@pytest.mark.parametrize("score", ["saved", "best"])
def test_weights_that_were_kept_in_memory_are_recognised(tmp_path, score):
    def function(trial):
        net, copies = Net(trial, steps=True), {}
        for loss in LOSSES:
            net.train(loss)
            copies[loss] = copy.deepcopy(net.loss)
            trial.report({"loss": loss})
        trial.save_model({"loss": copies[0.1]})

    done = run(function, tmp_path, score=score)
    assert (done.performance["loss"], done.epoch) == (0.1, 3)


@pytest.mark.parametrize("losses", [LOSSES, [0.5, 0.1, 0.6], [0.1, 0.6], [0.6, 0.1]], ids=str)
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("policy", ["each", "better"])
def test_a_path_given_at_the_end_has_the_score_of_its_last_write(tmp_path, losses, order, policy):
    def function(trial):
        file = trial.folder / "weights.txt"
        for count, loss in enumerate(losses, 1):
            is_due = policy == "each" or loss == min(losses[:count])
            if is_due and order == "before":
                file.write_text(str(loss))
            trial.report({"loss": loss})
            if is_due and order == "after":
                file.write_text(str(loss))
        trial.save_model(file)

    done = run(function, tmp_path)
    assert done.performance["loss"] == score_of(done)


def calls(*words):
    """A function with no loop of its own to go by: a number is a report, and `save` a save."""

    def function(trial):
        for place, word in enumerate(words):
            method = trial.save_model if word == "save" else trial.report
            method({"loss": torch.tensor(float(place) if word == "save" else word)})

    return function


def test_without_steps_or_a_loop_the_improvements_pair_the_saves(tmp_path):
    assert run(calls("save", 5, "save", 1, 6), tmp_path / "before").epoch == 2
    assert run(calls(5, "save", 1, "save", 6), tmp_path / "after").epoch == 2
    with pytest.raises(TrialError, match=r"which report scored the model.*score: last"):
        run(calls(5, 4, 6, "save", 7, 8), tmp_path / "unclear")


def test_a_model_that_no_report_scored_is_refused(tmp_path):
    def function(trial):
        net = Net(trial, steps=True)
        for loss in LOSSES:
            net.train(loss + 1)
            net.save()
            net.train(loss)
            trial.report({"loss": loss})

    with pytest.raises(TrialError, match="no report scored"):
        run(function, tmp_path)


def test_a_checkpoint_is_safe_at_once_if_no_save_follows_in_the_loop(tmp_path):
    def function(trial):
        for epoch in (1, 2):
            trial.report({"loss": 1}, checkpoint=epoch)
            assert trial.channel.commits[-1] == epoch
        trial.save_model(__file__)

    assert run(function, tmp_path).master.commits == [1, 2]


def test_progress_numbers_the_reports(tmp_path):
    def function(trial):
        for step in range((trial.restore() or 0) + 50, 201, 50):
            trial.report({"loss": 1 / step, "seen": float(step)}, checkpoint=step)

    done = run(function, tmp_path, [70], progress="seen")
    assert list(done.master.history) == done.master.commits == [50, 100, 150, 200]
    assert done.folder.name == "attempt-1"


@pytest.mark.parametrize(
    ("second", "cause"),
    [({}, "lacks; it has loss"), ({"seen": 4}, "seen 4 was reported after 5"),
     ({"seen": 5.5}, "whole numbers"), ({"seen": math.nan}, "whole numbers")],
)  # fmt: skip
def test_a_bad_counter_is_named(tmp_path, second, cause):
    def function(trial):
        trial.report({"loss": 1, "seen": 5})
        trial.report({"loss": 1} | second)

    with pytest.raises(TrialError, match=cause):
        run(function, tmp_path, progress="seen")
