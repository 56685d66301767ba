"""The source stays laid out as the contributors' pages describe it."""

import re
from collections import Counter

import pytest

from tests.harness import ROOT


def test_no_folder_has_more_than_twenty_modules():
    modules = (ROOT / "dasktrain").rglob("[!_]*.py")
    counts = Counter(module.parent for module in modules)
    assert 0 < max(counts.values()) <= 20, counts.most_common(1)


@pytest.mark.parametrize("page", ["ARCHITECTURE.md", "CONTRIBUTING.md"])
def test_each_module_that_a_page_names_exists(page):
    modules = [str(path) for top in ("dasktrain", "tests") for path in (ROOT / top).rglob("*.py")]
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / page).read_text())
    assert names
    assert [name for name in names if not any(m.endswith(f"/{name}") for m in modules)] == []
