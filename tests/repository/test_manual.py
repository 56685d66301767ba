"""The README's and the guides' examples, in the project that `init` writes."""

import re
import shlex
import sys

import pytest

from dasktrain.spec.load.yaml_file import read_file, read_text, to_yaml
from tests.harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/searching.md",
        "docs/folds.md",
        "docs/experiments.md",
        "docs/side-by-side.md",
    ],
)
def test_the_pipelines_and_the_python_of_a_page_run(project, page):
    project.cli("init", project.folder)
    examples = [
        read_text(text, page).data for text in blocks(page, "yaml") if "command:" not in text
    ]
    steps = [step for example in examples for step in example["steps"]]
    project.file.write_text(to_yaml(read_file(project.file).data | examples[0] | {"steps": steps}))
    scripts = []
    for text in blocks(page, "python"):
        named = re.match(r"# (\w+\.py)\n", text)
        project.write(named[1], text) if named else scripts.append(text)
    assert "spirals: finished" in project.cli("run", project.file)
    for script in scripts:
        assert (
            "val_accuracy" in project.spawn([sys.executable, "-c", script], project.folder).ends()
        )


def test_the_commands_for_overrides_and_updates_run(project):
    project.cli("init", project.folder)
    lines = [
        *blocks("docs/experiments.md", "sh"),
        blocks("docs/pipeline.md", "sh")[0].strip() + " --smoke",
    ]
    said = [
        project.cli(*shlex.split(line)[1:], cwd=project.folder)
        for line in "".join(lines).splitlines()
    ]
    assert "keeps 8 trials, sets aside 0, runs 4 trials" in said[1]
    assert re.search(r"model\.width=(8|16)\b", said[2])


def test_the_zoo_example_exports_each_named_model(project):
    project.copy("examples/zoo")
    project.run()
    assert len(list((project.out / "models").glob("*-[01].pt"))) == 8
    units = project.open()["test"].units("conv")
    clean, noisy = (units[name][0].performance for name in ("conv-clean", "conv-noisy"))
    assert noisy["test_noisy_accuracy"] > clean["test_noisy_accuracy"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
