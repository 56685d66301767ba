"""The examples in the pages under docs/."""

import re

from tests.harness import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def write_files(name, project):
    """Write out each example that begins with a file's name as a comment."""
    for block in blocks(name, "(?:python|yaml)"):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            project.write(named[1], block)
