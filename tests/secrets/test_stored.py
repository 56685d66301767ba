"""What a run refuses to store, and who can read what it does store. All values are made up."""

import os
import stat
import subprocess

import pytest

from dasktrain.cli.commands.results import compare
from dasktrain.errors import InputError
from dasktrain.launch.loading import load
from dasktrain.launch.preparing import prepare
from dasktrain.nodes.options import Options
from dasktrain.nodes.queues import sge
from dasktrain.spec.load.yaml_file import to_yaml
from dasktrain.spec.schema.queues import Queues
from tests.harness import ROOT, files_of, write_files_in

VALUE = "MadeUp123"
SHAPED = "hf_" + "MadeUp" * 6
STEP = {"name": "s", "type": "train", "command": "python train.py"}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def prepared(folder, *overrides, step=(), files=(), **keys):
    pipeline = to_yaml({"steps": [STEP | dict(step)], **keys})
    write_files_in(folder, {"train.py": "", "pipeline.yaml": pipeline, **dict(files)})
    return prepare(load(folder / "pipeline.yaml", overrides), None)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "keys",
    [
        {"step": {"params": {"hf_token": VALUE}}},
        {"step": {"params": {"token": VALUE}}},
        {"step": {"params": {"logger": {"apiKey": VALUE}}}},
        {"step": {"params": {"db.password": "madeup"}}},
        {"step": {"params": {"anything": SHAPED}}},
        {"step": {"params": {"data": f"https://blob.example/a?sv=1&sig={VALUE}"}}},
        {"step": {"command": f"python train.py --api-key {VALUE}"}},
        {"step": {"command": f"env WANDB_API_KEY={VALUE} python train.py"}},
        {"step": {"command": ["python", "train.py", "--password", VALUE]}},
        {"step": {"type": "search", "space": {"params.secret": {"choice": [VALUE]}}}},
        {"backup": f"memory://me:{VALUE}@host/x"},
        {"backup": f"memory://me:a/{VALUE}@host/x"},
        {"env": {"AWS_SECRET_ACCESS_KEY": VALUE}},
        {"secrets": [SHAPED]},
        {"tags": f"curl -H 'Authorization: Bearer {VALUE}'"},
        {"queues": {"system": "slurm", "setup": [f"export HF_TOKEN={VALUE}"]}},
    ],
    ids=str,
)
def test_a_credential_in_a_pipeline_is_refused_and_not_repeated(tmp_path, keys):
    with pytest.raises(InputError, match=r"pipeline\.yaml:\d+: .*top-level key secrets") as refusal:
        prepared(tmp_path, **keys)
    assert "madeup" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    "override",
    [
        f"steps.s.params.hf_token={VALUE}",
        f"steps.nope.params.hf_token={VALUE}",
        f"steps.s.params={{hf_token: {VALUE}}}",
        f"steps.s.params.hf_token=[{VALUE}",
        f"steps.s.params.password='a {VALUE}'",
        f"backup=sftp://me:{VALUE}@host/x",
    ],
)
def test_a_credential_in_set_is_refused_and_not_repeated(tmp_path, override):
    with pytest.raises(InputError, match=r"--set .*top-level key secrets") as refusal:
        prepared(tmp_path, override)
    assert VALUE not in str(refusal.value)


def test_a_credential_in_an_option_is_refused_and_a_reference_to_one_is_not():
    with pytest.raises(InputError, match=r"--remote-command.*top-level key secrets") as refusal:
        Options(hosts=("a",), remote_command=f"HF_TOKEN={VALUE} dasktrain").refuse_contradictions()
    assert VALUE not in str(refusal.value)
    Options(hosts=("me@a",), remote_command="HF_TOKEN=$(cat ~/t) dasktrain").refuse_contradictions()


def test_settings_that_only_sound_like_credentials_pass(tmp_path):
    params = {
        "pad_token": "<pad>",
        "eos_token": "ENDOFTEXT1",
        "max_tokens": 100000,
        "token": True,
        "tokenizer": "Qwen/Qwen2.5-0.5B",
        "instance_token": "sks",
        "cls_token": "[CLS]",
        "use_auth_token": "false",
        "hf_token": "${oc.env:HF_TOKEN}",
        "token_file": "t0ken.txt",
        "sort_key": "Length2024",
        "pooling_token": "last_hidden",
        "src_token": "eng_Latn",
        "class_token": "Photograph",
        "image": "docker://python:3.12@sha256:0123abcd",
        "ms_per_token": "0.0000125",
        "url": "http://host:8080/a@b",
        "bucket": "abfs://container@account/x",
    }
    command = "python train.py --max-tokens 100000 --pad_token=PADDING1 --use-auth-token --lr 0.001"
    step = {"params": params, "command": command}
    found = prepared(tmp_path, "steps.s.params.unk_token=UNKNOWN1", step=step)
    assert found.data["steps"][0]["params"] == params | {"unk_token": "UNKNOWN1"}


def test_the_value_of_a_secret_is_refused_wherever_it_would_be_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("DOOR_CODE", VALUE)
    with pytest.raises(InputError, match=r"--set steps\.s\.params\.x: .*DOOR_CODE") as refusal:
        prepared(tmp_path, f"steps.s.params.x={VALUE}", secrets=["DOOR_CODE"])
    assert VALUE not in str(refusal.value)
    with pytest.raises(InputError, match=r"keys\.py .*DOOR_CODE"):
        prepared(tmp_path, files={"keys.py": f"K = {VALUE!r}"}, secrets=["DOOR_CODE"])


def test_credential_files_are_not_stored_even_if_the_command_names_them(tmp_path):
    hidden = [
        "kaggle.json",
        "conf/secrets.yaml",
        "client_secret_1.json",
        "credentials.toml",
        ".env",
    ]
    stored = ["conf/model.yaml", "tokenizer.json", "special_tokens_map.json", "secrets.py"]
    files = dict.fromkeys([*hidden, *stored], "") | {"gcp-1.json": "-----BEGIN PRIVATE KEY-----"}
    step = {"command": "python train.py --env-file=.env kaggle.json"}
    assert {*prepared(tmp_path, step=step, files=files).snapshot.sources} == {"train.py", *stored}


def test_no_copy_is_more_readable_than_its_source_and_git_ignores_a_run(project):
    project.write("keys.py", "")
    project.write("team.py", "").chmod(0o640)
    project.write("closed/inner.py", "").parent.chmod(0o700)
    project.write("work.py", """
        def fit(trial):
            (trial.folder / "open.txt").touch()
            (trial.folder / "own.bin").touch(0o600)
            trial.save_model(trial.folder / "own.bin")
    """)  # fmt: skip
    (project.folder / "keys.py").chmod(0o600)
    step = {"name": "s", "type": "train", "function": "work:fit", "export": "../exported"}
    project.pipeline(step, backup="../backup", reuse=True)
    project.run()
    second = project.out.with_name("second")
    project.file.chmod(0o600)
    project.cli("run", project.file, "--out", second, "--set", "backup=../second")
    expected = {"keys.py": 0o600, "team.py": 0o640, "inner.py": 0o600, "work.py": 0o644}
    expected |= {"own.bin": 0o600, "model_0.bin": 0o600, "open.txt": 0o644}
    for run in (project.out, project.base / "backup", second):
        assert {name: mode_of(next(run.rglob(name))) for name in expected} == expected, run
    assert mode_of(project.base / "exported/s_0.bin") == 0o600
    assert (mode_of(project.out), mode_of(second)) == (0o755, 0o700)
    assert mode_of(project.base / "second/pipeline.yaml") == 0o600

    git = ["git", "-C", project.base]
    subprocess.run([*git, "init", "-q"], check=True)
    added = subprocess.check_output([*git, "add", "-An", "runs", "project"], text=True)
    assert "project/work.py" in added
    assert "runs/" not in added


@pytest.mark.parametrize(
    "name", ["pipeline.yaml", ".reports", "report.html", "join.json", "code/new.html", "../link"]
)
def test_compare_replaces_no_file_of_any_run(tmp_path, name):
    runs = [ROOT / f"tests/fixtures/format-{n}-finished" for n in (1, 2)]
    write_files_in(tmp_path / "other", {".reports": "a", "pipeline.yaml": "b", "report.html": "c"})
    (tmp_path / "link").symlink_to("other/report.html")
    before = files_of(tmp_path)
    with pytest.raises(InputError, match="of the run"):
        compare(runs, tmp_path / "other" / name)
    assert files_of(tmp_path) == before
    for _ in range(2):
        compare(runs, tmp_path / "other/comparison.html")


def test_a_queue_is_given_no_secret_and_grid_engine_no_other_credential(tmp_path, monkeypatch):
    (tmp_path / "qsub").write_text("#!/bin/sh\n/usr/bin/env >given; echo 1\n")
    (tmp_path / "qsub").chmod(0o755)
    variables = {"PATH": str(tmp_path), "DOOR_CODE": VALUE, "HF_TOKEN": VALUE, "LEVEL": "3"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    queues = Queues.model_validate({"system": "sge", "partitions": [{"name": "q"}]})
    (partition,) = queues.resolved().values()
    sge.SYSTEM.submit(tmp_path / "job.sh", tmp_path / "log", partition, ["DOOR_CODE"])
    given = {line.partition("=")[0] for line in (tmp_path / "given").read_text().splitlines()}
    assert given & variables.keys() == {"PATH", "LEVEL"}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"env": {"A": True}}, "env.A: must be text"),
        ({"env": {"A=B": "c"}}, "name of an environment variable"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "is set for each trial"),
        ({"env": {"A": "b"}, "secrets": ["A"]}, "is in secrets too"),
        ({"secrets": {"A": VALUE}}, "list of names"),
        ({"secrets": [f"A={VALUE}"]}, "only the name"),
    ],
)
def test_bad_variables_are_refused_and_not_repeated(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        prepared(tmp_path, **keys)
    assert VALUE not in str(refusal.value)
