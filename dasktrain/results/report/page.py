"""Assembling an HTML page, with its data, styles and scripts, in one file."""

from __future__ import annotations

import html
import importlib.util
import json
import re
import secrets
from pathlib import Path
from typing import Any

from dasktrain import disk
from dasktrain.errors import InputError
from dasktrain.results.report.contents import contents
from dasktrain.views.records import Describer

_HERE = Path(__file__).parent
_REPORT = (
    *("view.js", "elements.js", "figures.js", "trials.js", "filter.js", "dialog.js", "tables.js"),
    *("trial_tables.js", "repeats.js", "axes.js", "plots.js", "curves.js", "scores.js"),
    *("importance.js", "parallel.js", "lineage.js", "timeline.js", "failures.js", "polling.js"),
    *("live.js", "page.js"),
)
_RUN_LIST = ("view.js", "elements.js", "figures.js", "tables.js", "polling.js", "runs.js")


def report_page(name: str, data: Any) -> bytes:
    return _page(name, data, _REPORT)


def run_list_page(name: str, data: Any) -> bytes:
    return _page(name, data, _RUN_LIST, plotly="")


def as_json(data: Any) -> str:
    # Escaping "<" keeps the user's text from ending the element that holds the data.
    return json.dumps(data, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _page(title: str, data: Any, scripts: tuple[str, ...], **more: str) -> bytes:
    script = "\n".join((_HERE / "scripts" / name).read_text("utf-8") for name in scripts)
    texts = {"title": html.escape(title), "data": as_json(data), "script": script}
    return fill_template("template.html", **texts, **more)


def write_report(describer: Describer) -> Path:
    """Write `RUN/report.html`, and return its path. The run may be live."""
    page = report_page(describer.run.inputs.pipeline.name, contents(describer))
    path = describer.folder.html_report
    # The master and any number of `dasktrain report` commands may be writing at once.
    partial = disk.partial_name(path.with_name(f"{path.name}.{secrets.token_hex(4)}"))
    try:
        with partial.open("xb") as file:
            file.write(page)
        partial.replace(path)
    finally:
        disk.remove(partial)
    return path


def fill_template(template: str, **texts: str) -> bytes:
    """A page in which each `{{ name }}` is replaced by its text, the style sheet or plotly.js."""
    values = {name.encode(): text.encode(errors="backslashreplace") for name, text in texts.items()}
    values = {b"style": (_HERE / "style.css").read_bytes(), b"plotly": _plotly_js()} | values
    return re.sub(rb"\{\{ (\w+) \}\}", lambda m: values[m[1]], (_HERE / template).read_bytes())


def _plotly_js() -> bytes:
    """The plotly.js that the plotly package ships. Importing plotly to find it would be slow."""
    package = importlib.util.find_spec("plotly")
    if package is None or package.origin is None:
        raise InputError("the report needs plotly; run `pip install plotly`")
    return (Path(package.origin).parent / "package_data" / "plotly.min.js").read_bytes()
