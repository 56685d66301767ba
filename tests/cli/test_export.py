"""`dasktrain export`. Each model is loaded by its README, in a Python that has no dasktrain."""

import contextlib
import json
import random
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from PIL import Image

from dasktrain.project.snapshot import Snapshot
from dasktrain.spec.checks.credentials import credentials_in
from tests.harness import Project, files_of

SECRET, TOKEN = "s3cr3t-of-the-lab", "hf_" + "a1B2" * 9
NET = f"""
    import torch

    HUB = "{TOKEN}"

    def data(data_seed):
        inputs = torch.randn(60, 3)
        return {{"train": (inputs, (inputs[:, 0] > 0).long())}}

    def net(input_shape, num_outputs, width):
        return torch.nn.Sequential(torch.nn.Linear(*input_shape, width), torch.nn.Linear(width, num_outputs))

    def train(trial):
        import os
        print(os.environ["LAB_KEY"])
        model = torch.nn.Linear(1, trial.params["outputs"])
        trial.save_model(model)
        return {{"val_loss": model.weight.sum().item()}}
"""
BUILTIN = {
    "table": {"model": "mlp", "data": {"type": "csv", "path": "rows.csv", "target": "kind", "ignore": ["note"], "dates": ["day"], "drop_unlabelled": True, "test_split": 0.25}},
    "texts": {"model": "lstm", "data": {"type": "text", "path": "rows.csv", "text": "note", "target": "kind", "drop_unlabelled": True, "test_split": 0.25}},
    "images": {"model": "cnn", "data": {"type": "images", "path": "images", "test_split": 0.25}},
}  # fmt: skip
BUILTIN["folds"] = BUILTIN["table"] | {"folds": 2}


def write_data(project):
    chance, lines = random.Random(0), ["Size (cm);Colour;day;note;kind"]
    for row in range(60):
        size = "" if row % 9 == 0 else f"{chance.uniform(0, 9):.2f}"
        colour, kind = chance.choice(["Red", "red ", "dark  blue", "", "3.0"]), chance.choice("ab")
        note = " ".join(chance.choices(["Good,", "bad", "café", "so-so"], k=1 + row % 5))
        lines.append(
            f'{size};{colour};2024-0{1 + row % 9}-1{row % 7};"{note}";{kind if row != 4 else ""}'
        )
        (folder := project.folder / "images" / kind).mkdir(parents=True, exist_ok=True)
        Image.frombytes("RGBA", (8, 6 + row % 2), chance.randbytes(224)).save(folder / f"{row}.png")
    project.write("rows.csv", "\n".join(lines))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("e"))) as project:
        project.copy("examples/script")
        project.write("net.py", NET)
        project.write(".env", f"LAB_KEY={SECRET}")
        project.env["LAB_KEY"] = SECRET
        write_data(project)
        common = {"type": "train", "from": None, "objectives": {"val_loss": "min"}}
        own = {
            "model": {"type": "net:net", "width": 4},
            "data": "net:data",
            "trainer": {"epochs": 2},
        }
        steps = [{"name": "own", **common, **own}]
        steps += [{"name": "function", **common, "function": "net:train", "params": {"outputs": 2}}]
        for name, work in BUILTIN.items():
            steps += [
                {"name": f"fit_{name}", **common, **work, "trainer": {"epochs": 2}},
                {"name": name, "type": "evaluate"},
            ]
        script = {"run": "python train.py --seed {seed} --epochs 1", "model": "model.pt"}
        steps += [{"name": "script", **common, "command": script}]
        steps += [
            {
                "name": "test",
                "type": "evaluate",
                "command": "python train.py --test {parent_model}",
                "objectives": {"test_loss": "min"},
            }
        ]
        project.pipeline(*steps, secrets=["LAB_KEY"])
        project.run()
        project.write("net.py", "raise SystemExit('edited')")
        project.python = bare_python(project.base / "bare")
        before = files_of(project.out)
        yield project
        assert files_of(project.out) == before


def bare_python(folder):
    """A new environment with the installed libraries, linked one by one, but without dasktrain."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "dask" not in entry.name and entry.suffix != ".pth":
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def exported(project, step):
    folder = project.base / "exports" / step
    project.cli("export", project.out, folder, "--step", step)
    return folder, (folder / "README.md").read_text()


def follow_readme(project, folder, readme, scoring):
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    check = "import importlib.util; assert not importlib.util.find_spec('dasktrain')"
    variables = {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    argv = [project.python, "-P", "-c", f"{check}\n{code}\nprint(float({scoring}))"]
    return float(project.spawn(argv, project.folder, variables).ends().splitlines()[-1])


def stated(readme, metric):
    return pytest.approx(float(re.findall(rf"^{metric}: (.*)", readme, re.MULTILINE)[-1]), rel=1e-5)


def test_your_own_model_gives_its_score_on_the_held_out_rows(done):
    folder, readme = exported(done, "own")
    assert 'load.HELD_OUT["val"]' in readme
    rows = "[each[load.HELD_OUT['val']] for each in splits['train']]"
    scoring = f"(lambda x, y: torch.nn.functional.cross_entropy(model(x), y))(*{rows})"
    assert follow_readme(done, folder, readme, scoring) == stated(readme, "val_loss")
    assert done.open()["own"].best.performance["val_loss"] == stated(readme, "val_loss")
    assert re.search(r"^torch==\d[\d.]+$", (folder / "requirements.txt").read_text(), re.MULTILINE)
    assert (
        json.loads((folder / "record.json").read_text())["environment"]["python"]
        == sys.version.split()[0]
    )


@pytest.mark.parametrize("step", BUILTIN)
def test_a_built_in_model_gives_its_test_score_on_built_in_data(done, step):
    folder, readme = exported(done, step)
    label = "row.split('/')[0]" if step == "images" else "table[row]['kind']"
    targets = f"torch.tensor([load.CLASSES.index({label}) for row in load.HELD_OUT['test']])"
    scoring = f"torch.nn.functional.cross_entropy(outputs, {targets})"
    assert follow_readme(done, folder, readme, scoring) == stated(readme, "test_loss")


def test_a_function_gives_its_state_dict_and_no_secret_goes_along(done):
    folder, readme = exported(done, "function")
    shutil.copy(folder / "model.pt", done.folder / "model.pt")
    assert follow_readme(done, folder, readme, "saved['weight'].sum()") == stated(
        readme, "val_loss"
    )
    assert '"outputs": 2' in readme
    assert f'HUB = "{"*" * len(TOKEN)}"' in (folder / "code/net.py").read_text()
    key = (
        json.loads((done.out / "join.json").read_text())
        if (done.out / "join.json").exists()
        else {}
    )
    for path, content in files_of(folder).items():
        assert not any(
            each.encode() in content
            for each in (
                SECRET,
                TOKEN,
                "PRIVATE KEY",
                *(v for v in key.values() if isinstance(v, str) and len(v) > 99),
            )
        ), path


def test_by_default_it_is_the_last_model_and_a_script_scores_it(done):
    (folder := done.base / "empty").mkdir()
    assert "Exported test #0" in done.cli("export", done.out, ".", cwd=folder)
    readme = (folder / "README.md").read_text()
    scoring, training = re.findall(r"^\(cd code.*", readme, re.MULTILINE)
    variables = {"PATH": f"{done.python.parent}:/usr/bin:/bin"}
    for command, metric in ((scoring, "test_loss"), (training, "val_loss")):
        said = done.spawn(["sh", "-c", command], folder, variables).ends()
        assert float(re.findall(rf"{metric}: (\S+)", said)[-1]) == stated(readme, metric)


def test_a_folder_that_is_not_empty_and_a_changed_model_are_refused(done):
    done.cli("export", done.out, done.folder / "inside")
    assert not [name for name in Snapshot.take(done.folder, {}, None).sources if "inside" in name]
    before = files_of(done.folder)
    assert "is not an empty folder" in done.cli("export", done.out, done.folder, status=2)
    assert "is not an empty folder" in done.cli("export", done.out, done.file, status=2)
    assert "among the files of the run" in done.cli(
        "export", done.out, done.out / "output/x", status=2
    )
    assert files_of(done.folder) == before
    copy = shutil.copytree(done.out, done.base / "copy")
    (copy / "workers/own/0/.dasktrain/model.pt").write_bytes(b"other")
    assert "has changed since it was recorded" in done.cli(
        "export", copy, "new", "--step", "own", status=2
    )
    assert not (done.base / "new").exists()


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('os.environ["WANDB_API_KEY"] = "0123abcd4567"', ["0123abcd4567"]),
        ("db_password: hunter2hunter2\n", ["hunter2hunter2"]),
        ('login(api_key="abc-123-def")', ["abc-123-def"]),
        (f"login('{TOKEN}')", [TOKEN]),
        (f'wandb.login(key="{"a1" * 20}")', ["a1" * 20]),
        (
            'os.getenv("WANDB_API_KEY", "abcd1234"); add("--api-key", default="efgh5678")',
            ["abcd1234", "efgh5678"],
        ),
        (
            "WANDB_API_KEY=abcd1234 python a.py --api-key efgh5678\r\npassword: S3cr3t!pass # ours",
            ["abcd1234", "efgh5678", "S3cr3t!pass"],
        ),
        (
            'f(["password", "username"], "postgresql://%s:%s@%s/db", blank_token="BLANK_TOKEN_0")\ntoken = word2vec',
            [],
        ),
        (
            'api_key = os.environ["KEY"]\npad_token = "<pad>"\npassword = password\nsecret = load_secret2\n',
            [],
        ),
    ],
)
def test_credentials_are_found_in_code(text, found):
    assert [
        text[start:end] for start, end in credentials_in(text, is_python="(" in text or "[" in text)
    ] == found
