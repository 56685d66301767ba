"""The manual's examples run, its links resolve, and it mentions every released name."""

import re
import shlex
import sys

import pytest

from dasktrain.spec.load.yaml_file import read_file, read_text, to_yaml
from tests.documents import blocks, write_files
from tests.harness import ROOT

PATTERNS = ("*.md", "docs/**/*.md", "benchmarks/*.md", "examples/*/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def run_commands(project, lines, cwd):
    """Runs each `dasktrain ...` line, and returns the outputs."""
    return [project.cli(*shlex.split(line)[1:], cwd=cwd) for line in lines.splitlines()]


def run_python(project, code, cwd):
    return project.spawn([sys.executable, "-c", code], cwd).ends()


def test_the_tutorial_leads_from_a_script_to_a_model(project):
    script = (ROOT / "examples/script/train.py").read_text()
    folder = project.write("spirals/train.py", script).parent
    init, *commands = blocks("tutorial.md", "sh")
    run_commands(project, init, folder)
    # Every start of the script imports torch, so the test runs one short trial, without pauses.
    pipeline = read_text(blocks("tutorial.md", "yaml")[0], "tutorial").data
    pipeline["steps"][0] |= {"trials": 1, "pruner": None, "params": {"epochs": 3}}
    (folder / "pipeline.yaml").write_text(to_yaml(pipeline))

    check, smoke, run, status, log = run_commands(project, "".join(commands), folder)
    assert "for example: python train.py --seed 1457101151" in check
    assert "checkpoint matched last.pt; model matched model.pt" in smoke
    assert "spirals: finished" in run
    assert "test_accuracy=" in status
    assert "epoch 1/3  val_loss:" in log
    code = blocks("tutorial.md", "python")[0] + "assert weights['4.bias'].shape == (3,)"
    assert "test_accuracy" in run_python(project, code, folder)


@pytest.mark.parametrize(
    "pages",
    [
        ("trainer.md",),
        ("folds.md",),
        ("seeds.md",),
        ("searching.md", "reference/search.md", "experiments.md"),
    ],
    ids="+".join,
)
def test_the_pipelines_and_the_python_of_the_guides_run(project, pages):
    project.cli("init", project.folder)
    examples = [read_text(text, page).data for page in pages for text in blocks(page, "yaml")]
    steps = [step for example in examples for step in example.get("steps", [])]
    for step in steps:
        if "units" in step:
            step["from"] = None  # On its own page, no search precedes this step.
    project.file.write_text(to_yaml(read_file(project.file).data | examples[0] | {"steps": steps}))
    for page in pages:
        write_files(page, project)
    assert "spirals: finished" in project.cli("run", project.file)
    for code in (code for page in pages for code in blocks(page, "python")):
        if not code.startswith("# "):
            assert "val_accuracy" in run_python(project, code, project.folder)


def test_the_commands_for_overrides_and_updates_run(project):
    project.cli("init", project.folder)
    pipeline = read_file(project.file).data
    project.file.write_text(to_yaml(pipeline | {"steps": pipeline["steps"][:1]}))
    _, update = run_commands(project, blocks("experiments.md", "sh")[0], project.folder)
    assert "keeps 8 trials, sets aside 0, runs 4 trials" in update
    override = blocks("reference/cli.md", "sh")[0].replace("dasktrain run", "dasktrain check")
    assert "is valid" in run_commands(project, override, project.folder)[0]


def test_the_zoo_example_exports_each_named_model(project):
    project.copy("examples/zoo")
    project.run()
    assert len(list((project.out / "models").glob("*-[01].pt"))) == 8
    units = project.open()["test"].units("conv")
    clean, noisy = (units[name][0].performance for name in ("conv-clean", "conv-noisy"))
    assert noisy["test_noisy_accuracy"] > clean["test_noisy_accuracy"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_mentions_every_released_key_and_python_name():
    released = (ROOT / "tests/fixtures/released.txt").read_text()
    keys = re.findall(r"^key \w+\.(\w+)$", released, re.M)
    python_name = r"^python dasktrain\.(?!lightning|transformers)(?:\w+\.)?(\w+)"
    names = re.findall(python_name, released, re.M)
    text = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert len(keys) > 100
    assert {*keys, *names} - mentioned == set()
