"""A function that is paused or killed ends as an undisturbed one does."""

import json

from tests.steps import grid

DRAWS = """
    import json, os, random, signal, sys, numpy, torch
    from pathlib import Path
    import gates

    def draw():
        return [random.random(), numpy.random.rand(), torch.rand(1).item()]

    def one_epoch(trial, epoch, split):
        with open("draws.txt", "a") as file:
            print(json.dumps([split, draw()]), file=file)
        trial.report({"loss": trial.params["x"] / epoch}, checkpoint=epoch, last=epoch == 5)

    def restores_first(trial):
        epoch = trial.restore() or 0
        split = draw()
        while (epoch := epoch + 1) <= 5:
            one_epoch(trial, epoch, split)

    def restores_in_the_loop(trial):
        split = draw()
        for epoch in range((trial.restore() or 0) + 1, 6):
            one_epoch(trial, epoch, split)

    def in_ranks(trial):
        numpy.random.seed(trial.rank)
        split = draw()
        for epoch in range((trial.restore() or 0) + 1, 6):
            both = [None, None]
            torch.distributed.all_gather_object(both, [split, draw()])
            if trial.rank == 0:
                with open(trial.folder / "draws.txt", "a") as file:
                    print(json.dumps(both), file=file)
                trial.report({"loss": trial.params["x"] / epoch}, checkpoint=epoch, last=epoch == 5)

    def sends_before_its_loop(trial):
        sys.modules["dasktrain.runner.kinds.function_ranks"]._RENDEZVOUS_SECONDS = 1
        first = (trial.restore() or 0) + 1
        if trial.rank == 0:
            torch.distributed.send(torch.ones(1), 1)
        for epoch in range(first, 3):
            if trial.rank == 1 and epoch == first:
                torch.distributed.recv(torch.ones(1), 0)
            trial.report({"loss": trial.params["x"] / epoch}, checkpoint=epoch, last=epoch == 2)

    def saves_now_and_then(trial):
        false = [False, numpy.float32(1) < 0, torch.ones(()) < 0][trial.params["x"]]
        file = trial.folder / "epoch"
        for epoch in range(int(file.read_text()) + 1 if file.exists() else 1, 7):
            if epoch == 6 and str(trial.id) not in (gates.FOLDER / "notes").read_text().split():
                gates.note(trial.id)
                os.kill(os.getpid(), signal.SIGKILL)
            if epoch == 3:
                file.write_text("3")
            trial.report({"loss": epoch}, checkpoint=epoch == 3 or false)
"""


def test_pauses_change_neither_a_functions_set_up_nor_its_later_random_numbers(project, gates):
    project.write("draws.py", DRAWS)
    names = ("restores_first", "restores_in_the_loop")
    results = {}
    for pruner in ("auto", None):
        steps = (grid("", [1, 2, 3], name=n, pruner=pruner, reproducible=1) | {"function": f"draws:{n}"} for n in names)  # fmt: skip
        project.pipeline(*steps)
        project.out = project.out.with_name(str(pruner))
        project.run(cpus=1)
        best = [project.open()[name].best for name in names]
        assert [record.attempts > 1 for record in best] == [bool(pruner)] * 2
        for record in (r for r in project.open()[names[0]].records if r.status == "pruned"):
            results["pruned"] = (record.folder / "dasktrain-project/draws.txt").read_text()
        results[pruner] = [(record.folder / "draws.txt").read_text() for record in best]
    assert results["auto"] == results[None]
    assert results["pruned"].count("\n") == 1, "it keeps its files"
    assert len({json.loads(line)[1][0] for line in results["auto"][0].splitlines()}) == 5


def test_pauses_make_no_rank_repeat_its_random_numbers(project, gates):
    project.write("draws.py", DRAWS)
    results = {}
    for pruner in ("auto", None):
        step = grid("", [1, 2] if pruner else [1], pruner=pruner, processes=2, seed=5)
        project.pipeline(step | {"function": "draws:in_ranks"}, grace=1)
        project.out = project.out.with_name(str(pruner))
        project.run(cpus=2)
        best = project.open()["search"].best
        assert (best.attempts > 1) == bool(pruner)
        lines = (best.folder / "draws.txt").read_text().splitlines()
        results[pruner] = list(map(json.loads, lines))
    for epochs in results.values():
        with_own_seed = {second_rank[1].pop(1) for _, second_rank in epochs}
        assert len(with_own_seed) == 5
    assert results["auto"] == results[None]


def test_a_rank_that_rank_0_waits_for_is_not_held_at_its_loop(project, gates):
    project.write("draws.py", DRAWS)
    step = grid("", [1, 2], pruner="auto", processes=2)
    project.pipeline(step | {"function": "draws:sends_before_its_loop"})
    project.run(cpus=2)
    best = project.open()["search"].best
    assert (best.attempts, best.performance) == (2, {"loss": 0.5})
    assert "did not reach their loop together" in (best.folder / "log.txt").read_text()


def test_a_false_checkpoint_is_none(project, gates):
    project.write("draws.py", DRAWS)
    (gates.folder / "notes").touch()
    project.pipeline(grid("", [0, 1, 2]) | {"function": "draws:saves_now_and_then"})
    project.run(cpus=1)
    for record in project.open()["search"].records:
        assert record.attempts == 2
        assert record.history == [{"epoch": n, "loss": n} for n in range(1, 7)]
