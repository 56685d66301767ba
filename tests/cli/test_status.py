import csv
import json
import shutil
import signal

from tests.cli.conftest import AWKWARD
from tests.harness import DASKTRAIN, files_of


def at_the_gate(project, master, number=2):
    def waits():
        if not (project.out / "output" / "search" / ".reports").exists():
            return False
        records = project.open()["search"].records
        return len(records) > number and records[number].current_epoch == 2

    master.until(waits, f"trial {number} waiting")


def test_a_live_run_is_followed_to_its_end(gated):
    master = gated.start_run("--gpu-ids", "5", cpus=1)
    at_the_gate(gated, master)

    status = gated.cli("status", gated.out)
    assert "gated: running\n" in status
    assert "  2/4 trials have ended" in status
    assert "GPU 5  epoch 2  loss=2.5\n" in status
    assert "best so far:\n  #0  loss=0.5\n" in status
    so_far = "from python 2\nfrom C\nfrom a child\n"
    two = gated.start("logs", gated.out, "search", 2, "--follow")
    three = gated.start("logs", gated.out, "search", 3, "-f")
    step = gated.start("logs", gated.out, "search", "--follow")
    own = gated.start("logs", gated.out, "--follow")
    watch = gated.start("status", gated.out, "--watch")
    two.until_it_says(so_far)
    watch.until_it_says("search: running")
    assert gated.cli("logs", gated.out, "search", 2) == so_far

    (gated.folder / "open/2").touch()
    assert two.ends() == f"{so_far}last words 2\n"
    three.until_it_says("from a child")
    assert all(command.running for command in (master, step, own, watch, three))

    (gated.folder / "open/3").touch()
    said = master.ends()
    assert "\x1b" not in said
    assert three.ends().endswith("last words 3\n")
    assert sorted(step.ends().splitlines()) == sorted(
        gated.cli("logs", gated.out, "search").splitlines()
    )
    assert "#1 ValueError: [bold]broken[/bold] \\x1b[2J\n" in step.output
    assert own.ends() == gated.cli("logs", gated.out)
    assert "Starting gated" in own.output
    assert watch.ends().endswith(said[said.index("gated: finished") :])


def test_followers_end_on_ctrl_c_and_when_the_master_dies(gated):
    master = gated.start_run(cpus=1)
    at_the_gate(gated, master)
    watch, interrupted = (gated.start("status", gated.out, "--watch") for _ in range(2))
    follow = gated.start("logs", gated.out, "search", 2, "--follow")
    follow.until_it_says("from a child")
    for command in (watch, interrupted):
        command.until_it_says("search: running")

    interrupted.signal(signal.SIGINT)
    assert "Traceback" not in interrupted.ends(130)
    master.kill()
    assert "gated: crashed (its master is gone)" in watch.ends()
    assert follow.ends().endswith("the master is gone; `dasktrain resume` continues\n")
    records = json.loads(gated.cli("status", gated.out, "--json"))["search"]
    assert [record["status"] for record in records] == ["finished", "error", "stopped"]
    assert " crashed " in gated.cli("ls", gated.out)


def test_text_stays_text_in_status_and_logs(project, ended_run):
    before = files_of(ended_run)
    status, logs = project.cli("status", ended_run), project.cli("logs", ended_run, "search")
    for number, text in enumerate(AWKWARD):
        shown = text.replace("\x1b", "\\x1b")
        assert f"params.x={shown}\n" in status
        assert f"#{number} {shown}\n" in logs
    assert "#4 failed: SystemError: =cmd() \\x1b[2J\n" in status
    assert "\x1b" not in status + logs + project.cli("logs", ended_run)
    assert logs.startswith("#0 10%\n#0 100%\n#0 \n#0 bad \\xff byte\n")
    assert files_of(ended_run) == before


def test_text_stays_text_in_trials_csv(ended_run):
    with (ended_run / "output" / "search" / "trials.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["params.x"] for row in rows[:3]] == ["[red]x[/red]", "<script>", "'=1+1"]
    assert rows[0]["'=sum"] == "1"
    assert rows[4]["message"].startswith("SystemError: =cmd()")


def test_logs_names_a_wrong_step_or_trial(project, ended_run):
    assert 'did you mean "search"' in project.cli("logs", ended_run, "serch", status=2)
    output = project.cli("logs", ended_run, "search", 9, "--follow", status=2)
    assert "has no trial 9; its last is 4" in output


def test_logs_ends_quietly_when_its_reader_has_gone(project, ended_run):
    copy = shutil.copytree(ended_run, project.out)
    (copy / "logs" / "master.log").write_text("line\n" * 500_000)
    line = f"set -o pipefail; {' '.join(DASKTRAIN)} logs {copy} | head -1"
    assert project.spawn(["bash", "-c", line]).ends() == "line\n"


def test_output_that_finds_no_room_is_an_error(project, ended_run):
    for arguments in (f"status {ended_run} --json", f"logs {ended_run}"):
        line = f"{' '.join(DASKTRAIN)} {arguments} > /dev/full"
        said = project.spawn(["bash", "-c", line]).ends(1)
        assert said == "the output could not be written: No space left on device\n"


def test_ls_lists_the_sound_runs_beside_a_damaged_one(project, ended_run):
    for name in ("good", "bad"):
        shutil.copytree(ended_run, project.base / "runs" / name)
    (project.base / "runs" / "bad" / ".reports").write_bytes(b"something else entirely, and long")
    _, bad, good = project.cli("ls").splitlines()
    assert bad.split()[:2] == ["runs/bad", "unreadable"]
    assert good.split()[:2] + good.split()[4:] == [
        *("runs/good", "finished", "1/1", "5", "search:", "loss=0")
    ]


def test_report_writes_the_page_again(project, ended_run):
    page = shutil.copytree(ended_run, project.out) / "report.html"
    page.unlink(missing_ok=True)
    assert project.cli("report", project.out) == f"Wrote {page}\n"
    assert "</html>" in page.read_text()
    page.unlink()
    (page / "in the way").mkdir(parents=True)
    assert "cannot be written" in project.cli("report", project.out, status=2)
