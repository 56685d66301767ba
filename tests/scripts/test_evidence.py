"""Real scripts whose record once was not what they did."""

import json
import shutil
import textwrap

import pytest

from dasktrain.core.state import events

START = """
    import argparse, json, os, pathlib, signal, time
    import gates

    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=float, default=0)
    parser.add_argument("--resume")
    given = parser.parse_args()
    state = json.load(open(given.resume)) if given.resume else {"epoch": 0, "best": 99}

    def save(name, **more):
        pathlib.Path(name).parent.mkdir(exist_ok=True, parents=True)
        pathlib.Path(name).write_text(json.dumps(state | more))
"""
SAVES = {"checkpoint": "last.json", "resume": "--resume {checkpoint}"}

PAUSING = {"reproducible": 1}
"""Makes a trial pause at each rung, even if it is promoted at once."""


def write(project, loop, command, *, kind="search", run="python t.py", **keys):
    project.write("t.py", textwrap.dedent(START) + textwrap.dedent(loop))
    step = {"name": "s", "type": kind, "command": {"run": run, **command}, "objectives": {"val_loss": "min"}}  # fmt: skip
    if kind == "search":
        step |= {"space": {"params.x": {"choice": [0, 1]}}, "sampler": "grid", "pruner": "auto"}
    project.pipeline(step | keys)


def model_of(record):
    return json.loads(record.load_model().read_text())


@pytest.mark.parametrize("run", ["python t.py", ["sh", "-c", 'python t.py "$@" | tee out.txt', "-"]], ids=["direct", "through tee"])  # fmt: skip
def test_the_score_is_that_of_the_saved_improvement(project, gates, run):
    loop = """
        for epoch, loss in enumerate([[0.5, 0.1, 0.6], [0.6, 0.5, 0.4]][int(given.x)], 1):
            if loss < state["best"]:
                state["best"] = loss
                save("best.json")
            print(f"epoch {epoch} val_loss: {loss}")
            print(f"val_acc: {epoch}")
    """
    write(project, loop, {"model": "best.json"}, run=run, pruner=None)
    project.run()
    best = project.open()["s"].best
    assert (best.performance, model_of(best)["best"]) == ({"val_loss": 0.1, "val_acc": 2}, 0.1)


def test_a_script_that_forgets_its_best_and_saves_it_late_keeps_it_through_pauses(project, gates):
    loop = """
        out, best = f"out/{time.time_ns()}", 99
        for epoch in range(state["epoch"] + 1, 7):
            time.sleep(0.2)
            state["epoch"], loss = epoch, given.x + [0.9, 0.5, 0.1, 0.6, 0.7, 0.8][epoch - 1]
            print(f"epoch {epoch}/6 val_loss: {loss}")
            save(f"{out}/last.json")
            if loss < best:
                time.sleep(0.3)
                best = loss
                save(f"{out}/best.json")
    """
    write(
        project,
        loop,
        SAVES | {"checkpoint": "out/*/last.json", "model": "out/*/best.json"},
        **PAUSING,
    )
    project.run(cpus=1)
    best = project.open()["s"].best
    assert (best.attempts, best.performance, model_of(best)["epoch"]) == (3, {"val_loss": 0.1}, 3)


def test_a_script_that_saves_before_it_validates_scores_each_epoch_once(project, gates):
    loop = """
        for epoch in range(state["epoch"] + 1, 6):
            state["epoch"] = epoch
            save("last.json")
            time.sleep(0.3)
            if epoch == 4 and not given.resume:
                os.kill(os.getpid(), signal.SIGKILL)
            print(f"val_loss: {1 / epoch} really: {epoch}")
            gates.note(epoch)
    """
    write(project, loop, SAVES | {"model": "last.json"}, kind="train")
    project.run()
    best = project.open()["s"].best
    assert [(row["epoch"], row["really"]) for row in best.history] == [(n, n) for n in range(1, 6)]
    assert (gates.notes, model_of(best)["epoch"]) == (list("12345"), 5)


@pytest.mark.parametrize("shown", ["epoch {epoch}", ""], ids=["with its epoch", "without"])
def test_a_script_that_saves_only_weights_is_no_longer_paused(project, gates, shown):
    loop = f"""
        for epoch in range(1, 6):
            time.sleep(0.2)
            state["epoch"] += 1
            save("last.json")
            print(f"{shown} trained: {{state['epoch']}} val_loss: {{given.x + 1 / state['epoch']}}")
    """
    write(project, loop, SAVES, pruner={"type": "asha", "pause": True})
    assert "s: continues without pausing, as the script resumed at" in project.run(cpus=1)
    best, other = project.open()["s"].records
    assert [(row["epoch"], row["trained"]) for row in best.history] == [(n, n) for n in range(1, 6)]
    assert (best.attempts, other.status) == (3, "pruned")


def test_a_script_that_resumes_without_its_optimizers_state_is_no_longer_paused(project, gates):
    loop = """
        import torch

        weight = torch.tensor(state["best"] + 0.0, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
        for epoch in range(state["epoch"] + 1, 4):
            weight.grad = torch.tensor(1.0)
            optimizer.step()
            print(f"epoch {epoch}/3 val_loss: {weight.item()}")
            save("last.json", epoch=epoch, best=weight.item())
    """
    write(project, loop, SAVES, space={"params.x": {"choice": [0]}}, **PAUSING)
    assert "resumes without its optimizer's state" in project.run()
    assert project.open()["s"].best.performance == {"val_loss": 99 - 1 - 1.5 - 1.75}


@pytest.mark.parametrize("saved_as", ["weight", "older_name"])
def test_a_script_whose_resume_skips_weights_is_no_longer_paused(project, gates, saved_as):
    loop = f"""
        import torch

        model = torch.nn.Linear(1, 1, bias=False)
        model.load_state_dict({{"pretrained_head": torch.ones(1)}}, strict=False)
        torch.nn.init.constant_(model.weight, 99)
        if state["epoch"]:
            model.load_state_dict({{"{saved_as}": torch.tensor([[state["best"]]])}}, strict=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for epoch in range(state["epoch"] + 1, 4):
            model.weight.grad = torch.ones(1, 1)
            optimizer.step()
            print(f"epoch {{epoch}}/3 val_loss: {{model.weight.item()}}")
            save("last.json", epoch=epoch, best=model.weight.item())
    """
    write(project, loop, SAVES, space={"params.x": {"choice": [0]}}, **PAUSING)
    assert ("without some of its weights" in project.run()) == (saved_as == "older_name")
    assert project.open()["s"].best.performance == {"val_loss": 96}


def test_a_copy_of_the_best_weights_that_is_saved_at_the_end_is_not_the_last_reports(
    project, gates
):
    loop = """
        import copy, io, torch

        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.fill_(2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for epoch in range(3):
            model.weight.grad = torch.ones(1, 1)
            optimizer.step()
            print(f"val_loss: {model.weight.item() ** 2}")
            best = copy.deepcopy(model.state_dict()) if epoch < 2 else best
            torch.save(best, io.BytesIO())
        torch.save(best, "best.pt")
    """
    write(project, loop, {"model": "best.pt"}, kind="train")
    assert "saves those unscored" in project.run(status=1)
    project.run("--set", "steps.s.score=best", "--update")
    best = project.open()["s"].best
    assert (best.performance["val_loss"], best.load_model()["weight"].item()) == (0, 0)


def test_a_model_among_many_is_chosen_by_the_history_and_not_by_file_times(project, gates):
    loop = """
        for epoch in range(state["epoch"] + 1, 15):
            gates.hold(epoch)
            state["epoch"], loss = epoch, abs(epoch - 12) / 10
            if loss < state["best"]:
                state["best"] = loss
                save(f"best-{epoch}.json")
            print(f"epoch {epoch}/14 val_loss: {loss}")
            save("last.json")
    """
    write(project, loop, SAVES | {"model": "best-*.json"}, kind="train")
    gates.hold(14)
    master = project.start_run()
    gates.saved(master, "s", 0, 13)
    master.until((project.out / "workers/s/0/best-12.json").exists)
    master.kill()
    project.assert_no_process_is_left()
    gates.release(14)
    project.out = shutil.copytree(project.out, project.base / "restored", copy_function=shutil.copy)
    (project.out / "workers/s/0/best-7.json").touch()
    project.cli("resume", project.out)
    best = project.open()["s"].best
    assert (best.performance, model_of(best)["epoch"]) == ({"val_loss": 0}, 12)


def test_epochs_from_0_count_as_those_from_1_in_a_budget(project, gates):
    loop = "for epoch in range(4): print(f'epoch {epoch} val_loss: {given.x}'); gates.note(epoch)"
    write(project, loop, {}, pruner=None, epoch_budget=12, space={"params.x": {"choice": list(range(8))}})  # fmt: skip
    project.run(cpus=1)
    assert len(gates.notes) == 12


def test_a_metrics_file_that_is_kept_open_pairs_its_rows_with_their_models(project, gates):
    loop = """
        file = open("metrics.tsv", "w")
        file.write("epoch\\ttrain_loss\\tval_loss\\n")
        for epoch, loss in enumerate([3, 1, 2, 4], 1):
            if loss < state["best"]:
                state["best"] = loss
                save("best.json")
            file.write(f"{epoch}\\t\\t{loss}\\n")
            file.write(f"{epoch}\\t{10 * epoch}\\t\\n")
    """
    write(project, loop, {"metrics_file": "metrics.tsv", "model": "best.json"}, kind="train")
    project.run()
    best = project.open()["s"].best
    assert [row["train_loss"] for row in best.history] == [10, 20, 30, 40]
    assert (best.performance, model_of(best)["best"]) == ({"val_loss": 1, "train_loss": 20}, 1)


def test_a_shell_script_is_followed_from_outside(project):
    project.write("t.sh", """
        done=$(cat last 2>/dev/null || echo 0); epoch=0
        for loss in 5 1 2 3; do
            epoch=$((epoch + 1)); [ $epoch -le $done ] && continue
            sleep 1
            [ $epoch -le 2 ] && echo $loss > best
            echo "epoch $epoch val_loss: $loss"
            echo $epoch > last
        done
    """)  # fmt: skip
    command = {"run": "sh t.sh", "checkpoint": "last", "model": "best"}
    project.pipeline({"name": "s", "type": "search", "command": command, "objectives": {"val_loss": "min"}, "space": {"params.x": {"choice": [0]}}, "sampler": "grid", "pruner": "auto", **PAUSING})  # fmt: skip
    project.run()
    best = project.open()["s"].best
    assert (best.performance, best.load_model().read_text()) == ({"val_loss": 1}, "1\n")
    assert project.events("s", events.TrialPaused)


PLAIN = """
    for epoch in range(state["epoch"] + 1, 7):
        print(f"epoch {epoch}/6 val_loss: {given.x + 1 / epoch}")
        save("last.json", epoch=epoch)
        time.sleep(0.2)
    save("model.json")
"""


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"resume": "--continue {checkpoint}"}, "failed as it resumed; correct command.resume: t.py: error: unrecognized"),
        ({"resume": "--x=0"}, "resumed at epoch 1, from a checkpoint of 2"),
        ({"model": "no/such.pt"}, 'saved no model at "no/such.pt"; it made last.json, model.json'),
        ({"checkpoint": "last.pt"}, 'saved no checkpoint at "last.pt"'),
    ],
)  # fmt: skip
def test_smoke_fails_on_a_wrong_resume_or_path(project, gates, wrong, said):
    write(project, PLAIN, SAVES | {"model": "model.json"} | wrong)
    assert said in project.run("--smoke", status=1)


def test_smoke_shows_the_source_the_files_and_the_resume(project, gates):
    write(project, PLAIN, SAVES | {"model": "model.json"})
    said = project.run("--smoke")
    for text in ("from the output", "checkpoint matched last.json", "model matched model.json", "stopped and resumed at epoch"):  # fmt: skip
        assert text in said
