"""Backups of awkward files, under a narrow S3 policy, and of a step that is still running."""

import shutil
import threading
import urllib.parse

import boto3
import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from dasktrain import disk
from dasktrain.core.state.events import CheckpointSaved
from dasktrain.store import backup
from dasktrain.store.journal import JournalReader
from dasktrain.store.layout import RunFolder
from tests.harness import files_of, write_files_in

TRIAL = "workers/fit/0"


@pytest.fixture
def run(tmp_path):
    write_files_in(tmp_path / "run", {".reports": "run", "output/fit/.reports": "step"})
    return tmp_path / "run"


def back_up(run, url):
    return backup.back_up(backup.Backup(RunFolder(run), str(url), run.parent, "id"), ["fit"])


def contents(folder):
    found = {str(path.relative_to(folder)): data for path, data in files_of(folder).items()}
    return {name: data for name, data in found.items() if name != ".backup.json"}


def test_the_longest_names_and_a_file_that_becomes_a_folder_are_backed_up(run, tmp_path):
    names = ["n" * 250, "n" * 255, "é" * 127, "a", ".a", "b/c"]
    for turn in "12":
        write_files_in(run / TRIAL, {name: turn + name for name in names})
        back_up(run, tmp_path / "backup")
        assert contents(tmp_path / "backup") == contents(run)
    shutil.rmtree(run / TRIAL)
    write_files_in(run / TRIAL, {"a/c": "", "b": ""})
    back_up(run, tmp_path / "backup")
    assert contents(tmp_path / "backup") == contents(run)


def test_a_backup_that_breaks_off_keeps_the_checkpoint_of_its_journal(run, tmp_path, monkeypatch):
    names = [f"{TRIAL}/model.pt", f"{TRIAL}/optimizer.pt", "output/fit/.reports"]
    write_files_in(run, dict.fromkeys(names, "1"))
    back_up(run, tmp_path / "backup")
    write_files_in(run, dict.fromkeys(names, "22"))
    copy = shutil.copyfile

    def copy_all_but_the_journal(source, target):
        if source.name == ".reports":
            raise OSError("the head node is lost")
        copy(source, target)

    monkeypatch.setattr(disk.shutil, "copyfile", copy_all_but_the_journal)
    with pytest.raises(OSError, match="lost"):
        back_up(run, tmp_path / "backup")
    assert [(tmp_path / "backup" / name).read_text() for name in names] == ["1"] * 3


@pytest.fixture
def limited_s3(monkeypatch):
    """An S3 server on loopback, whose policy allows objects and listings only under `mine/`."""
    moto, is_limited = DomainDispatcherApplication(create_backend_app), threading.Event()

    def with_policy(request, respond):
        path, query = request["PATH_INFO"], urllib.parse.parse_qs(request["QUERY_STRING"])
        is_listing = request["REQUEST_METHOD"] == "GET" and path.rstrip("/") == "/limited"
        key = query.get("prefix", [""])[0] if is_listing else path.removeprefix("/limited/")
        if key.startswith("mine/") or not is_limited.is_set():
            return moto(request, respond)
        respond("403 Forbidden", [])
        body = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    server = make_server("127.0.0.1", 0, with_policy, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    variables = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")
    variables |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}", "no_proxy": "127.0.0.1"}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    client = boto3.Session().client("s3", endpoint_url=variables["AWS_ENDPOINT_URL"])
    client.create_bucket(Bucket="limited")
    is_limited.set()
    s3fs.S3FileSystem.clear_instance_cache()
    yield client
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()


@pytest.mark.parametrize("prefix", ["mine", "mine/digits"])
def test_a_policy_that_is_limited_to_a_prefix_is_enough(run, limited_s3, prefix):
    def stored():
        listed = limited_s3.list_objects_v2(Bucket="limited", Prefix=f"{prefix}/workers/")
        return [each["Key"].removeprefix(f"{prefix}/{TRIAL}/") for each in listed["Contents"]]

    too_long = "/".join(["n" * 250] * 5)
    write_files_in(run / TRIAL, {"a": "", "b": "", too_long: ""})
    assert back_up(run, f"s3://limited/{prefix}") == [f"{TRIAL}/{too_long}"]
    assert stored() == ["a", "b"]
    (run / TRIAL / "a").unlink()
    back_up(run, f"s3://limited/{prefix}")
    assert stored() == ["b"]


def test_a_running_trial_resumes_from_the_backup_after_the_head_node_is_lost(project):
    project.write("work.py", """
        import os

        def fit(trial):
            first = trial.restore() or 0
            if os.environ.get("RESTORED"):
                return {"first": first}
            for epoch in range(first + 1, 10**6):
                trial.report({"loss": 1}, checkpoint=epoch)
    """)  # fmt: skip
    backup = project.base / "backup"
    project.pipeline({"name": "fit", "type": "train", "function": "work:fit"}, backup=str(backup), backup_seconds=0.2)  # fmt: skip

    def last_epoch(folder):
        events = JournalReader(folder / "output/fit/.reports", "step").read()
        return max((each.epoch for each in events if isinstance(each, CheckpointSaved)), default=0)

    run = project.start_run(cpus=1)
    early = run.until(lambda: last_epoch(backup), "a first backup")
    run.until(lambda: last_epoch(backup) > early, "a later backup")
    project.cli("set", project.out, "backup=null")
    run.until(lambda: not any(project.out.glob(".incoming/backup-*")), "the last backup's end")
    run.kill()
    shutil.rmtree(project.out)
    saved = last_epoch(shutil.copytree(backup, project.out))
    project.cli("resume", project.out, env={"RESTORED": "1"})
    assert project.open()["fit"].best.performance["first"] == saved
